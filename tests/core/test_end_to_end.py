"""The commands and the Python interface, as a user calls them."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
import yaml
from PIL import Image
from sklearn.metrics import roc_auc_score

import jaxossl
from jaxossl import runtime
from jaxossl.data import user_split
from jaxossl.runs.config import SHIPPED, resolve
from jaxossl.runs.inputs import load_inputs
from jaxossl.runs.plan import make_plan
from jaxossl.training.trainer import Trainer
from tests.helpers import open_set, run_cli, shapes

QUICK = {"backbone": "small-8", "steps": 120, "mirror": False, "turns": "predict"}
NAMES = ["é cat", "dog", "=1+1", "emu", "yak"]  # the last two are unknown


def write_images(folder, labels, seed, by_class=True):
    for index, (image, label) in enumerate(zip(shapes(labels, seed), labels, strict=True)):
        path = folder / (NAMES[label] if by_class else "deep/er") / f"{index:03} ü.PNG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(path)


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_images(root / "labeled", np.arange(24) % 3, 1)
    write_images(root / "pool", np.arange(120) % 5, 2, by_class=False)
    write_images(root / "test", np.arange(100) % 5, 3)
    (root / "pool" / "torn.jpg").write_bytes(b"\xff\xd8 not a picture")
    settings = [f"--set={key}={value}" for key, value in QUICK.items()]
    sources = ["--labeled", "labeled", "--unlabeled", "pool", "--test", "test"]
    done = run_cli("train", *sources, *settings, "--out", "run", cwd=root)
    assert done.returncode == 0, done.stderr
    assert "Training sieve" in done.stderr and "Test accuracy" in done.stdout
    assert "Skipping 1 that cannot be read" in done.stderr
    return root


def test_training_screens_the_pool_and_lists_the_damaged_image(root):
    rows, metrics = (
        read_rows(root / "run/pool.csv"),
        json.loads((root / "run/metrics.json").read_text()),
    )
    assert list(rows[0]) == [
        "path",
        "label",
        "confidence",
        "unknown_score",
        "is_unknown",
        "p_correct",
    ]
    flagged = np.array([row["is_unknown"] == "true" for row in rows])
    assert np.mean(flagged == (np.arange(120) % 5 > 2)) > 0.9
    assert metrics["test"]["accuracy"] > 0.95 and metrics["test"]["auroc"] > 0.95
    assert metrics["pool"]["unknown_share"] == pytest.approx(0.4, abs=0.08)
    assert metrics["pool"]["skipped"] == 1
    assert "torn.jpg" in read_rows(root / "run/skipped.csv")[0]["path"]


def test_the_run_records_its_arithmetic(root):
    about = yaml.safe_load((root / "run/config.yaml").read_bytes())["run"]
    assert about["arithmetic"] == ("bfloat16" if runtime.has_onednn() else "float32")


def test_a_moved_run_predicts_what_it_wrote(root, tmp_path):
    moved = shutil.copytree(root / "run", tmp_path / "moved")
    done = run_cli("predict", moved, "pool", "--out", tmp_path / "again.csv", cwd=root)
    assert done.returncode == 0, done.stderr
    *readable, torn = read_rows(tmp_path / "again.csv")
    assert readable == read_rows(root / "run/pool.csv") and torn["label"] == ""


def test_evaluate_agrees_with_scikit_learn(root):
    printed = json.loads(run_cli("evaluate", "run", "--test", "test", "--json", cwd=root).stdout)
    result = jaxossl.predict(root / "run", root / "test")
    unknown = [path.split("/")[-2] in NAMES[3:] for path in result["path"]]
    assert printed["test"]["auroc"] == pytest.approx(
        roc_auc_score(unknown, result["unknown_score"])
    )


def test_suggestions_and_analysis_are_written(root, tmp_path):
    assert (
        run_cli("suggest", root / "run", "--count", 9, "--out", tmp_path / "next.csv").returncode
        == 0
    )
    assert sum((tmp_path / row["path"]).exists() for row in read_rows(tmp_path / "next.csv")) == 9
    again = run_cli("suggest", root / "run", "--out", tmp_path / "next.csv")
    assert again.returncode == 2 and "may hold your answers" in again.stderr

    done = run_cli("analyze", root / "run", root / "test/dog", "--out", tmp_path / "table.csv")
    assert done.returncode == 0, done.stderr
    logits = np.sort(jaxossl.load(root / "run").logits(shapes(np.arange(100) % 5, 3)[1::5] / 255))
    margins = [float(row["margin"]) for row in read_rows(tmp_path / "table.csv")]
    np.testing.assert_allclose(margins, logits[:, -1] - logits[:, -2], atol=1e-3)


def test_logits_are_a_pure_function_of_any_leading_shape(root):
    model, x = jaxossl.load(root / "run"), shapes(np.arange(6) % 3, 5) / np.float32(255)
    assert model.features(x.reshape(2, 3, 8, 8, 1)).shape == (2, 3, 32)
    assert jax.vmap(jax.jacrev(model.logits))(x).shape == (6, 3, 8, 8, 1)
    best = np.array(model.classes)[model.logits(x).argmax(1)]
    assert best.tolist() == model.predict(x)["label"].tolist() == NAMES[:3] * 2
    with pytest.raises(jaxossl.InputError, match=r"floats in \[0, 1\]"):
        model.logits(shapes([0]))


def test_the_test_set_has_no_bearing_on_the_model():
    data = open_set()
    images, labels = data.pop("test")
    models = [jaxossl.fit(**data, test=test, **QUICK) for test in (None, (255 - images, labels))]
    np.testing.assert_array_equal(*(model.predict(images)["unknown_score"] for model in models))


@pytest.mark.parametrize("pool", ["unknown classes", "another camera"])
def test_a_foreign_pool_leaves_the_labels_only_classifier_and_says_so(pool, tmp_path):
    data = open_set()
    known = 255 - shapes(np.arange(120) % 3, 2)
    data["unlabeled"] = shapes(3 + np.arange(120) % 2, 2) if pool == "unknown classes" else known
    ours = jaxossl.fit(**data, out=tmp_path, **QUICK)
    alone = jaxossl.fit(**data, method="supervised", **QUICK)
    x = data["test"][0] / np.float32(255)
    np.testing.assert_array_equal(ours.logits(x), alone.logits(x))
    assert "another camera" in " ".join(
        json.loads((tmp_path / "metrics.json").read_text())["notes"]
    )
    assert jaxossl.predict(tmp_path, data["unlabeled"])["is_unknown"].mean() > 0.7


def test_few_labels_without_an_upright_leave_the_labels_only_classifier():
    data, settings = open_set(), QUICK | {"turns": "none"}
    ours, alone = (jaxossl.fit(**data, method=name, **settings) for name in ("sieve", "supervised"))
    images, truth = data["test"]
    np.testing.assert_array_equal(ours.logits(images / 255), alone.logits(images / 255))
    assert ours.predict(images)["is_unknown"][truth > 2].mean() > 0.6  # 3 labels are held out


@pytest.mark.parametrize("pool", [0, 1])
def test_without_a_pool_most_known_images_are_still_kept(pool, tmp_path):
    """The highest of 12 held-out scores rejects a Beta(1, 12) share of known images: 1/13 on
    average, but over a quarter in one run of 30. So the bound is on the mean of several runs."""
    data, rejected = open_set(labels_per_class=20, pool=pool, test=500), []
    for seed in range(4):
        jaxossl.fit(**data, out=tmp_path / str(seed), seed=seed, **QUICK)
        metrics = json.loads((tmp_path / str(seed) / "metrics.json").read_text())
        assert metrics["cutoff"]["source"] == "held-out labels"
        assert metrics["test"]["unknown_rejected"] > 0.9
        assert "another camera" not in " ".join(metrics["notes"])
        rejected.append(metrics["test"]["known_rejected"])
    assert np.mean(rejected) < 0.25


def test_a_pools_copy_of_a_held_out_image_is_not_trained_on():
    data = open_set(pool=96)
    images, _ = data["labeled"]
    config = resolve(None, QUICK)
    split = user_split(data["labeled"], np.concatenate([data["unlabeled"], images]))
    planned = make_plan(config, load_inputs(config, split), began=0).training
    memory = Trainer(planned.task, planned.stages, 120).first_state().memory
    drawn = np.flatnonzero(memory["pool"])
    np.testing.assert_array_equal(
        np.setdiff1d(np.arange(24, 144), drawn), 120 + planned.task.held_out
    )


def test_embeddings_need_no_backbone(tmp_path):
    data = open_set()
    (images, labels), (test, truth) = data["labeled"], data["test"]

    def flat(x):
        return x.reshape(len(x), -1) / np.float32(255) - 0.5

    jaxossl.fit((flat(images), labels), flat(data["unlabeled"]), out=tmp_path)
    result = jaxossl.predict(tmp_path, flat(test))
    assert np.mean(result["label"][truth < 3].astype(int) == truth[truth < 3]) == 1
    assert roc_auc_score(truth >= 3, result["unknown_score"]) > 0.95
    with pytest.raises(jaxossl.InputError, match="takes embeddings of width 64"):
        jaxossl.predict(tmp_path, test)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labeled": "no/such/folder"}, "no/such/folder"),
        ({"labeled": (shapes([0, 0]), [0, 0])}, "only one class"),
        ({"treshold": 0.5}, "Did you mean 'threshold'"),
        ({"threshold": 1.5}, "threshold is 1.5. It must be a number from 0 to 1"),
        ({"method": "seive"}, "Did you mean 'sieve'"),
        ({"backbone": "wrn-27-2"}, r"6n \+ 4"),
        ({"backbone": "smal"}, "Did you mean 'small'"),
        ({"steps": 0}, "steps is 0"),
        ({"steps": 5, "minutes": 1}, "Give only one"),
        ({"mismatch": 0.3}, "belongs to a protocol"),
        ({"config": "paf/minst"}, "Did you mean 'paf/mnist'"),
        ({"config": "paf/mnist"}, "draws its own images"),
        ({"frozen": True, "backbone": "small"}, "needs a pretrained backbone"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(change, message, tmp_path):
    with pytest.raises(jaxossl.InputError, match=message):
        jaxossl.fit(**open_set() | change, out=tmp_path / "run")
    assert not list(tmp_path.glob("run/[!.]*"))


def test_bad_input_exits_with_2_and_one_message(tmp_path):
    done = run_cli("train", "--labeled", tmp_path / "absent", "--out", tmp_path / "run")
    assert done.returncode == 2
    assert "absent" in done.stderr and len(done.stderr.splitlines()) == 1


def test_flags_win_over_the_file_which_wins_over_defaults(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("method: paf\nsteps: 9\nseed: 3\nsettings: {paf: {rate: 1e-3, views: 2}}\n")
    config = resolve(file, {"minutes": 2, "paf.views": 5})
    assert (config.steps, config.minutes, config.seed) == (None, 2, 3)
    assert (config.build_method().rate, config.build_method().views) == (0.001, 5)
    assert resolve(file, {"method": "sieve"}).settings == {}


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("[pw]a[fd]/*.yaml")), ids=lambda p: p.stem)
def test_shipped_configs_resolve_by_name(path):
    assert resolve(f"{path.parent.name}/{path.stem}", {}).method == path.parent.name


def test_methods_are_listed():
    done = run_cli("methods", "--json")
    assert {"sieve", "paf", "supervised"} <= {method["name"] for method in json.loads(done.stdout)}
