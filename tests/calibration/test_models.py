"""What a finished model does with its calibration: blank images, `keep` and `p_correct`."""

import csv
import io
import json
import zipfile
from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

import jaxossl
from jaxossl.calibration.blank import BlankFilter
from tests.helpers import open_set, run_cli, shapes

QUICK = {"method": "supervised", "backbone": "small-8", "steps": 40, "mirror": False}


def odd_images(shape):
    rng = np.random.default_rng(0)
    lens_cap, static = rng.normal(8, 2, (3, *shape)), rng.integers(0, 256, (8, *shape))
    return np.uint8(
        [*(np.full(shape, level) for level in (0, 128, 255)), *lens_cap.clip(0), *static]
    )


def digits():
    data = load_digits()
    return np.uint8(data.images[..., None] * 255 / 16), data.target


def photo_patches():
    """Random squares of two photos, shrunk to 16 pixels."""
    rng, photos = np.random.default_rng(0), [*map(Image.fromarray, load_sample_images().images)]
    boxes = [(*corner, *(corner + 250)) for corner in rng.integers(0, 170, (300, 2)).astype(float)]
    patches = [photos[n % 2].crop(box).resize((16, 16)) for n, box in enumerate(boxes)]
    return np.stack(patches), np.arange(300) % 2


@pytest.mark.parametrize("collection", [digits, photo_patches])
def test_blank_and_noise_images_are_told_from_real_ones(collection):
    images, labels = collection()
    blank = BlankFilter.fit(images[:50], labels[:50])
    assert blank(odd_images(images.shape[1:]) / 255).all()
    assert blank(images[50:] / 255).mean() < 0.02


def test_a_class_of_blank_or_noise_images_passes():
    images, labels = digits()
    odd = odd_images((8, 8, 1))
    blank = BlankFilter.fit(np.r_[images[:50], odd], np.r_[labels[:50], [10] * 6, [11] * 8])
    assert not blank(odd / 255).any()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, (images, labels) = tmp_path_factory.mktemp("calibrated"), digits()
    known = np.flatnonzero(labels[:200] < 6)
    jaxossl.fit((images[known], labels[known]), images[200:900], out=folder / "run", **QUICK)
    np.savez(folder / "test.npz", images=images[900:], labels=labels[900:])
    return folder / "run"


def test_a_blank_image_is_flagged_and_keeps_the_methods_own_score(run):
    model, odd = jaxossl.load(run), odd_images((8, 8, 1))
    said, unfiltered = model.predict(odd), replace(model, blank_filter=None).predict(odd)
    assert said["is_unknown"].all() and not said["p_correct"].any()
    np.testing.assert_allclose(said["unknown_score"], unfiltered["unknown_score"], atol=1e-5)


def test_keep_moves_the_cutoff_alone(run):
    model, test = jaxossl.load(run), run.parent / "test.npz"
    usual, strict = model.predict(test), model.predict(test, keep=0.7)
    for column in ("label", "unknown_score", "p_correct"):
        np.testing.assert_array_equal(usual[column], strict[column])
    rejected = [model.evaluate(test, keep=keep)["known_rejected"] for keep in (0.7, None, 0.995)]
    assert rejected[0] == pytest.approx(0.3, abs=0.12) and rejected[0] > rejected[1] > rejected[2]
    assert model.keeping(0.95).cutoff == model.cutoff


@pytest.mark.parametrize("keep", [0, 1, 99, "0.9", float("nan")])
def test_a_keep_that_is_no_share_is_refused(run, keep):
    with pytest.raises(jaxossl.InputError, match=r"such as 0\.99"):
        jaxossl.predict(run, "nowhere", keep=keep)


def test_a_model_without_a_calibration_says_so(run):
    model = replace(jaxossl.load(run), calibration=None)
    assert np.isnan(model.predict(digits()[0][:3])["p_correct"]).all()
    with pytest.raises(jaxossl.InputError, match="Train it again"):
        model.keeping(0.99)


@pytest.mark.slow
def test_the_commands_take_keep(run, tmp_path):
    test, model = run.parent / "test.npz", jaxossl.load(run)
    expected = model.predict(test, keep=0.7)
    rows = list(csv.DictReader(io.StringIO(run_cli("predict", run, test, "--keep", 0.7).stdout)))
    assert [row["is_unknown"] == "true" for row in rows] == list(expected["is_unknown"])
    done = run_cli("evaluate", run, "--test", test, "--keep", 0.7, "--json")
    rejected = json.loads(done.stdout)["test"]["known_rejected"]
    assert rejected == model.evaluate(test, keep=0.7)["known_rejected"]

    run_cli("export", run, "--format", "jax", "--keep", 0.7, "--out", tmp_path / "m.zip")
    program = jax.export.deserialize(
        bytearray(zipfile.ZipFile(tmp_path / "m.zip").read("model.jax"))
    )
    images = np.r_[np.load(test)["images"], odd_images((8, 8, 1))]
    served, expected = program.call(images), model.predict(images, keep=0.7)
    assert (served["is_unknown"] == expected["is_unknown"]).mean() > 0.995
    np.testing.assert_allclose(served["p_correct"], expected["p_correct"], atol=1e-3)


def test_without_a_pool_a_second_network_calibrates_the_cutoff():
    model = jaxossl.fit(open_set(labels_per_class=40)["labeled"], **QUICK)
    assert model.cutoff.source == "held-out labels" and model.metrics["held_out"]["count"] == 24
    assert model.predict(shapes(np.arange(300) % 3, 5))["is_unknown"].mean() < 0.2


def test_blank_images_in_the_pool_do_not_draw_the_cutoff():
    data = open_set(labels_per_class=20, pool=200)
    data["unlabeled"] = np.r_[data["unlabeled"], np.zeros((200, 8, 8, 1), np.uint8)]
    metrics = jaxossl.fit(**data, **QUICK | {"method": "sieve", "steps": 60}).metrics
    assert metrics["pool"]["unknown_share"] == pytest.approx(0.7, abs=0.12)
    assert metrics["test"]["unknown_rejected"] > 0.7


@pytest.mark.slow
def test_a_frozen_backbone_flags_blank_and_noise_images_too():
    (images, labels), odd = photo_patches(), odd_images((16, 16, 3))
    pool = np.r_[images[20:80], odd]
    model = jaxossl.fit((images[:20], labels[:20]), pool, frozen=True, image_size=56)
    for said in (model.pool, model.predict(pool)):
        assert said["is_unknown"][60:].all() and not said["p_correct"][60:].any()
        assert (said["p_correct"][:60] > 0).mean() > 0.9
