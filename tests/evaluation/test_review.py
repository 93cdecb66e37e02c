import dataclasses
import io

import numpy as np
import pytest
from PIL import Image

from jaxossl.data import ImageSet
from jaxossl.review import likeness
from jaxossl.review.candidates import find_candidates
from jaxossl.review.copies import duplicates
from jaxossl.review.mislabeled import suspects
from jaxossl.review.pictures import picture
from tests.evaluation import made


def image_set(values, files=None):
    return ImageSet(values, [str(row) for row in range(len(values))], None, [], files)


def photos(count, seed):
    coarse = made.pictures(count, seed, size=4)
    return np.array([Image.fromarray(pixels).resize((96, 96)) for pixels in coarse])


def saved_again(pixels):
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "jpeg", quality=60)
    return np.asarray(Image.open(encoded))


def found(test, *training):
    return [dataclasses.astuple(pair) for pair in duplicates(test, training)]


def test_exact_resaved_and_resized_copies_are_found_but_not_lookalikes():
    labeled, pool, test = photos(20, 1), photos(300, 2), photos(30, 3)
    test[2], test[5] = labeled[7], saved_again(pool[200])
    test[9] = Image.fromarray(pool[3]).resize((40, 40)).resize((96, 96))
    test[11] = pool[4]
    test[11, 42:48, 42:48] ^= 128  # the same scene with a small defect
    assert found(*map(image_set, (test, labeled, pool))) == [
        (2, 0, 7, True),
        (5, 1, 200, False),
        (9, 1, 3, False),
    ]


def test_close_embeddings_count_as_copies_only_when_the_photos_agree(tmp_path):
    pool_photos, test_photos = photos(3, 1), photos(3, 2)
    test_photos[1] = pool_photos[1]
    pool = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
    test = pool + np.float32([[0.01], [0.01], [0]])
    files = [str(tmp_path / f"{number}.jpg") for number in range(6)]
    for number, pixels in enumerate([*pool_photos, *test_photos]):
        Image.fromarray(pixels).resize((300 if number < 3 else 150,) * 2).save(files[number])
    assert found(image_set(test, files[3:]), image_set(pool, files[:3])) == [
        (1, 0, 1, False),
        (2, 0, 2, True),
    ]
    assert found(image_set(test), image_set(pool)) == [(2, 0, 2, True)]


def test_sorted_sketches_find_what_comparing_all_pairs_would():
    rng = np.random.default_rng(0)
    references = rng.normal(size=(20_000, 48))
    rows = rng.choice(len(references), 500)
    queries = references[rows] + 0.1 * rng.normal(size=(500, 48))
    closest = likeness.closest(likeness.sketch(queries), likeness.sketch(references), 20_000)
    np.testing.assert_array_equal(closest, rows)


def test_a_wrong_label_is_found_even_when_the_logits_have_learnt_it():
    scored = made.scored(np.arange(30) % 3)
    assert suspects(scored) == []
    scored.images.labels[3], scored.logits[3] = "fox", [0, 0, 9]
    (suspect,) = suspects(scored)
    assert (suspect.row, suspect.looks_like, suspect.votes) == (3, "cat", 7)
    assert scored.images.labels[suspect.like_row] == "cat"


def test_a_class_too_small_to_outvote_others_is_not_suspected():
    assert suspects(made.scored([0] * 20 + [1] * 3 + [2])) == []


@pytest.mark.parametrize("sizes", [(90,), (60, 30, 12), (2400, 1200, 400)])
def test_each_unknown_class_becomes_one_group(sizes):
    kinds = np.repeat([0, *range(3, 3 + len(sizes))], [20, *sizes])
    groups = find_candidates(made.findings(pool=made.scored(kinds, seed=5, labeled=False))).groups
    assert [set(kinds[group.rows]) for group in groups] == [{3 + n} for n in range(len(sizes))]
    assert [group.size for group in groups] == pytest.approx(sizes, rel=0.1)


def test_pictures_are_upright_and_outlive_their_file(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    Image.new("RGB", (60, 20)).save(tmp_path / "a.jpg", exif=exif)
    files = [str(tmp_path / "a.jpg"), str(tmp_path / "gone.jpg")]
    images = image_set(made.pictures(2, 0), files)
    assert picture(images, 0).size == (20, 60)
    np.testing.assert_array_equal(picture(images, 1), images.images[1])
    assert picture(image_set(np.zeros((2, 5), np.float32), files), 1) is None
