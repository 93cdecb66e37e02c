import dataclasses
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxossl.data import read_table, user_split, write_table
from jaxossl.errors import InputError
from jaxossl.review.results import write_results
from jaxossl.review.suggest import suggest
from tests.evaluation import made

KINDS = np.arange(100) % 5  # of the pool that `made.findings` has


def suggested_rows(folder, findings, count):
    write_results(folder, findings)
    return [int(path) for path in suggest(folder, count, folder)["path"]]


def test_a_short_list_has_each_unknown_group_and_the_closest_calls(tmp_path):
    findings = made.findings()
    findings.pool.logits[[10, 21]] = [[3, 2.9, 0], [0, 3, 2.8]]
    rows = suggested_rows(tmp_path, findings, 4)
    assert sorted(KINDS[rows[::2]]) == [3, 4]
    assert rows[1::2] == [10, 21]
    columns = suggest(tmp_path, 4, tmp_path)
    assert columns["label"] == [""] * 4
    assert columns["reason"][:3] == ["unknown group 1", "doubtful: cat or dog", "unknown group 2"]


def test_doubtful_images_are_varied(tmp_path):
    kinds = np.repeat([0, 1, 2], 10)
    pool = made.scored(kinds, seed=4, labeled=False)
    pool.logits[:] = np.outer(np.arange(1, 31), [1, 0, 0])  # the ten closest calls are all alike
    assert set(kinds[suggested_rows(tmp_path, made.findings(pool=pool), 3)]) == {0, 1, 2}


@pytest.mark.parametrize("embeddings", [False, True])
def test_no_copies_and_nothing_already_answered(tmp_path, embeddings):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(130, 32)).astype("f4") if embeddings else made.pictures(130, 7)
    labeled, pool = values[:30], values[30:]
    pool[0], pool[13] = labeled[5], pool[3]
    pool[[6, 11]] = pool[1] + 0.01 if embeddings else pool[1] ^ 1
    findings = made.findings(
        labeled=made.scored(np.arange(30) % 3, images=labeled),
        pool=made.scored(KINDS, images=pool, labeled=False),
        test=None,
        declared_unknown=np.arange(100) == 3,
    )
    rows = suggested_rows(tmp_path, findings, 100)
    assert len(rows) == 95
    assert len({1, 6, 11} & set(rows)) == 1
    assert set(range(100)) - set(rows) - {1, 6, 11} == {0, 3, 13}


def answer(columns, path):
    columns["label"][:3] = ["=new", "unknown", "cat"]
    write_table(path, columns)
    return read_table(path)["path"]


@pytest.mark.parametrize("where", [".", "sheets/round 2", "link"])
def test_answers_about_files_go_back_into_labeled(tmp_path, monkeypatch, where):
    monkeypatch.chdir(tmp_path)
    paths = [f"=pool/é;{row}.png" for row in range(10)]
    for path, pixels in zip(
        [*paths, "l/cat/a.png", "l/dog/a.png"], made.pictures(12, 9), strict=True
    ):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    Path("sheets/round 2").mkdir(parents=True)
    Path("link").symlink_to("sheets/round 2")
    files = [str(tmp_path / path) for path in paths]
    pool = made.scored(KINDS[:10], seed=9, labeled=False, paths=paths, files=files)
    write_results(tmp_path, made.findings(pool=pool))

    cells = answer(suggest(tmp_path, 6, Path(where)), Path(where, "answers.csv"))
    assert where == "link" or not any(Path(cell).is_absolute() for cell in cells)
    named = [str(Path(where, cell).resolve()) for cell in cells]
    split = user_split(["l", f"{where}/answers.csv"], "=pool")
    assert split.classes == ("=new", "cat", "dog")
    assert split.labeled.files[2:] == [named[0], named[2]]
    assert split.pool.select(split.declared_unknown).files == [named[1]]
    assert len(split.pool) == 10


def test_answers_about_rows_of_an_array_go_back_into_labeled(tmp_path):
    findings = made.findings()
    labeled, pool = findings.labeled.images, findings.pool.images.images
    np.savez(tmp_path / "labeled.npz", images=labeled.images, labels=labeled.labels)
    np.savez(tmp_path / "pool.npz", images=pool)
    write_results(tmp_path, findings)
    rows = [int(cell) for cell in answer(suggest(tmp_path, 6, tmp_path), tmp_path / "answers.csv")]

    split = user_split([tmp_path / "labeled.npz", tmp_path / "answers.csv"], tmp_path / "pool.npz")
    added = split.labeled.load(split.labeled.native_format())
    np.testing.assert_array_equal(added.images[30:], pool[[rows[0], rows[2]]])
    assert added.labels[30:].tolist() == ["=new", "cat"]
    assert np.flatnonzero(split.declared_unknown).tolist() == [rows[1]]


def test_the_user_hears_of_a_bad_count_a_short_pool_and_missing_files(tmp_path, caplog):
    with pytest.raises(InputError, match="not a finished run"):
        suggest(tmp_path, 5, tmp_path)
    pool = made.scored([0, 4], seed=8, labeled=False)
    images = dataclasses.replace(pool.images, files=[str(tmp_path / name) for name in "ab"])
    write_results(tmp_path, made.findings(pool=dataclasses.replace(pool, images=images)))
    for count in (0, 2001):
        with pytest.raises(InputError, match="from 1 to 2,000"):
            suggest(tmp_path, count, tmp_path)
    assert suggest(tmp_path, 5, tmp_path)["path"] == ["b", "a"]
    assert "only 2 distinct images" in caplog.text
    assert "no longer where the run read them" in caplog.text
