"""What a model from `fit` or `load` gives, and the folder that it saves."""

import csv
import errno
import gc
import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import yaml
from PIL import Image
from sklearn.metrics import roc_auc_score

import jaxossl
from jaxossl.errors import InputError
from jaxossl.exchange.export import export
from jaxossl.models.small import SmallNet
from jaxossl.review.report import write_report
from jaxossl.review.suggest import suggest
from tests.exchange import made
from tests.faults.toy import BACKBONE, METHOD
from tests.helpers import open_set

DATA = open_set()
TOY = {"method": METHOD, "backbone": BACKBONE, "steps": 24}
IMAGES, TRUTH = DATA["test"]


def contents(folder):
    return {p.name: p.read_bytes() for p in folder.iterdir() if p.is_file() and p.name != ".lock"}


def embeddings(**sizes):
    def flat(images):
        return images.reshape(-1, 64) / np.float32(255) - 0.5

    data = open_set(**sizes)
    return {k: (flat(v[0]), v[1]) if type(v) is tuple else flat(v) for k, v in data.items()}


@pytest.fixture(scope="module")
def model():
    return jaxossl.fit(**DATA, **TOY)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    jaxossl.fit(**DATA, **TOY, out=out)
    return out


def test_metrics_and_pool_are_those_of_the_files_however_the_model_was_got(model, run):
    metrics = json.loads((run / "metrics.json").read_text())
    with (run / "pool.csv").open() as file:
        rows = list(csv.DictReader(file))
    for got in (model, jaxossl.load(run), jaxossl.fit(**DATA, **TOY, out=run)):
        assert got.metrics | {"seconds": 0} == metrics | {"seconds": 0}
        assert got.pool["is_unknown"].tolist() == [row["is_unknown"] == "true" for row in rows]
        assert list(got.pool) == list(rows[0])
        for name, column in model.predict(DATA["unlabeled"]).items():
            np.testing.assert_array_equal(got.pool[name], column, strict=True)


def test_evaluate_agrees_with_scikit_learn_and_with_the_run(model):
    measures, predicted, known = model.evaluate(DATA["test"]), model.predict(IMAGES), TRUTH < 3
    assert measures["auroc"] == pytest.approx(roc_auc_score(~known, predicted["unknown_score"]))
    assert measures["accuracy"] == np.mean(predicted["label"][known].astype(int) == TRUTH[known])
    assert measures == model.metrics["test"]
    with pytest.raises(InputError, match="Labels are needed"):
        model.evaluate(IMAGES)


@pytest.mark.parametrize("mirror", [False, True])
def test_probabilities_are_the_softmax_of_the_logits_that_predict_uses(mirror):
    model, pixels = made.predictor(SmallNet(2), mirror=mirror), made.pixels(5)
    views = (pixels, pixels[:, :, ::-1])[: 1 + mirror]
    logits = np.mean([model.logits(view / np.float32(255)) for view in views], axis=0)
    found = model.predict_proba(pixels)
    np.testing.assert_allclose(found, scipy.special.softmax(logits, axis=1), atol=1e-5)
    assert [model.classes[k] for k in found.argmax(1)] == model.predict(pixels)["label"].tolist()


def test_probabilities_never_shift_past_an_unreadable_image(model, tmp_path):
    (tmp_path / "a.png").write_bytes(b"torn")
    Image.fromarray(IMAGES[0, ..., 0]).save(tmp_path / "b.png")
    found = model.predict_proba(tmp_path)
    assert np.isnan(found[0]).all()
    np.testing.assert_allclose(found[1:], model.predict_proba(IMAGES[:1]), atol=1e-6)


def test_a_model_without_a_folder_saves_what_out_would_have_held(model, run, tmp_path):
    saved, written = contents(model.save(tmp_path / "new/run")), contents(run)
    assert set(written) - set(saved) == {"history.jsonl"}
    for name in set(saved) - {"metrics.json", "report.html", "model.safetensors"}:
        assert saved[name] == written[name], name
    np.testing.assert_equal(jaxossl.predict(tmp_path / "new/run", IMAGES), model.predict(IMAGES))


def test_a_saved_folder_serves_as_a_run(model, tmp_path):
    folder = model.save(tmp_path / "saved")
    before = contents(folder)
    write_report(folder)
    assert len(suggest(folder, 5, tmp_path)["path"]) == 5
    export(folder, "jax", tmp_path / "model.zip")
    export(folder, "split", tmp_path / "split.npz", **DATA)
    np.testing.assert_array_equal(np.load(tmp_path / "split.npz")["x_pool"], DATA["unlabeled"])
    assert jaxossl.fit(**DATA, **TOY, out=folder).metrics == model.metrics
    assert contents(folder) == before


def test_a_loaded_model_saves_a_copy_also_once_its_folder_is_gone(run, tmp_path):
    first = shutil.copytree(run, tmp_path / "a" / run.name)
    (first / "teacher.safetensors").write_bytes(b"a method's own file")
    expected, loaded = contents(first), jaxossl.load(first)
    shutil.rmtree(first)
    assert contents(loaded.save(tmp_path / "b" / run.name)) == expected


def test_a_model_without_results_has_none_and_still_saves(tmp_path):
    loaded = jaxossl.load(made.run_folder(tmp_path / "a", made.predictor(SmallNet(2))))
    assert loaded.metrics is None and loaded.pool is None
    assert contents(loaded.save(tmp_path / "b")) == contents(tmp_path / "a")


@pytest.mark.parametrize("name", ["thesis.tex", "config.yaml", "pool.csv", "model.safetensors"])
def test_save_leaves_someone_elses_files_untouched(model, name, tmp_path):
    (tmp_path / name).write_text("title: mine")
    for target in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=r"something else|not a jaxossl run|is a file"):
            model.save(target)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "title: mine")]


def test_save_refuses_another_run(model, run):
    before = contents(run)
    with pytest.raises(InputError, match="holds a run already"):
        model.save(run)
    assert contents(run) == before


def test_a_save_that_fails_does_not_block_the_next(model, tmp_path, monkeypatch):
    replace = Path.replace

    def full_at_the_last_file(partial, path):
        if path.name == "metrics.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(partial, path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "replace", full_at_the_last_file)
        model.save(tmp_path)
    assert jaxossl.load(model.save(tmp_path)).metrics == model.metrics


@pytest.mark.parametrize(("name", "attribute"), [("metrics.json", "metrics"), ("pool.csv", "pool")])
def test_a_damaged_result_is_named_and_does_not_stop_predictions(run, tmp_path, name, attribute):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / name).write_text("{torn")
    loaded = jaxossl.load(copy)
    assert len(loaded.predict(IMAGES)["label"]) == len(IMAGES)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        getattr(loaded, attribute)


@pytest.mark.parametrize("pool", [0, 120])
def test_a_run_on_embeddings_has_results_too_and_lets_go_of_its_data(pool, tmp_path):
    data = embeddings(pool=pool)
    model, given = jaxossl.fit(**data), weakref.ref(data["unlabeled"])
    assert len(model.pool["label"]) == model.metrics["pool"]["images"] == pool
    assert model.evaluate(data["test"]) == model.metrics["test"]
    record = yaml.safe_load((model.save(tmp_path) / "config.yaml").read_bytes())
    assert (record["backbone"], record["run"]["chosen"]) == ("embeddings", ["backbone", "frozen"])
    del data
    gc.collect()
    assert given() is None
