"""WAD's rounds, its plans, and whole runs."""

import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxossl
from jaxossl import runtime, storage
from jaxossl.errors import InputError
from jaxossl.methods import Task
from jaxossl.methods.wad import Wad, teacher
from jaxossl.methods.wad.method import PROMOTIONS
from jaxossl.models.backbones import build_backbone
from jaxossl.models.network import Model, Network
from jaxossl.runs import plan
from jaxossl.runs.config import resolve
from jaxossl.training import schedule
from tests.helpers import open_set, shapes

TINY = {"method": "wad", "backbone": "small-8", "batch_size": 16, "mirror": False}


def task_of(labels, backbone="small-8", shape=(8, 8, 1), **fields):
    return Task(
        take=lambda rows: np.zeros((len(rows), *shape), np.uint8),
        labels=np.asarray(labels),
        classes=fields.pop("classes", max(labels) + 1),
        backbone=build_backbone(backbone),
        **fields,
    )


def begun(method, task, z, logits):
    """A round whose teacher gives `z` and whose student gives `logits`."""
    run = SimpleNamespace(
        task=task,
        memory={"labels": task.labels.copy(), "labeled": task.spread(task.labeled)},
        archive={},
        log={},
        finished={"teacher": "teacher"},
        scan=lambda rows, view=None, model=None: (
            {"projection": z[rows]} if model else {"logits": logits[rows]}
        ),
    )
    method.begin(run)
    return run


def test_rounds_match_a_loop_over_lists():
    rng = np.random.default_rng(0)
    z, logits = np.float32(rng.normal(size=(2, 66, 3)))
    task = task_of([0, 1, 2] * 2 + [-1] * 60, declared_unknown=np.array([6, 7]))
    method = Wad(alpha=0.5, decay_rounds=3)
    run = begun(method, task, z, logits)
    unit, log_p = z / np.linalg.norm(z, axis=1, keepdims=True), jax.nn.log_softmax(logits).tolist()
    known, guesses = {row: row % 3 for row in range(6)}, dict.fromkeys(range(8, 66))

    for run.index, count in enumerate([0, 12, 2, 0]):  # ⌊58·2/9⌋ and ⌊46/18⌋
        method.next_round(run)
        ranked = sorted(guesses, key=lambda u: -log_p[u][guesses[u] or 0])
        for row in ranked[:count]:
            known[row] = guesses.pop(row)
            assert run.archive["promoted after"][row] == run.index
        weights = np.zeros(66)
        for u in guesses:
            c = [max(unit[u] @ unit[a] for a in known if known[a] == k) for k in range(3)]
            guesses[u], weights[u] = np.argmax(c), max(c) - sorted(c)[1]
        for mask, labels, rows in (("labeled", "labels", known), ("remaining", "guesses", guesses)):
            found = np.flatnonzero(run.memory[mask])
            assert dict(zip(found, run.memory[labels][found], strict=True)) == rows
        np.testing.assert_allclose(run.memory["weights"], weights, atol=1e-6)


def test_an_empty_pool_has_no_weight_and_no_promotion():
    z = np.eye(4, dtype=np.float32)
    run = begun(Wad(alpha=1.0), task_of([0, 1, 0, 1]), z, z)
    for run.index in range(2):
        Wad(alpha=1.0).next_round(run)
    assert not run.memory["weights"].any() and not run.archive["promoted after"].any()
    assert run.memory["labels"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("method", "task", "message"),
    [
        (Wad(), task_of([0, 0, -1]), "at least two classes"),
        (Wad(), task_of([0, 1, -1], classes=3), "at least one image each"),
        (Wad(whiten=True), task_of([0, 1], shape=(64, 64, 3)), "whiten=false"),
        (Wad(teacher="nowhere"), task_of([0, 1]), "no file nowhere"),
    ],
)
def test_what_does_not_suit_is_refused_before_training(method, task, message):
    with pytest.raises(InputError, match=message):
        method.stages(task)


def test_a_teachers_file_must_hold_a_teacher_for_these_images(tmp_path):
    method, model = Wad(teacher=str(tmp_path)), Model(Network(build_backbone("small"), ()), {})
    storage.save(teacher.as_file(model, task_of([0, 1]).image_shape), tmp_path / teacher.FILE)
    assert [stage.name for stage in method.stages(task_of([0, 1]))] == ["student"]
    with pytest.raises(InputError, match=r"shape \(8, 8, 1\), but these have \(8, 8, 3\)"):
        method.stages(task_of([0, 1], shape=(8, 8, 3)))
    storage.save({"row": np.arange(3)}, tmp_path / teacher.FILE)
    with pytest.raises(InputError, match="holds no teacher"):
        method.stages(task_of([0, 1]))


def planned(name, backbone, **overrides):
    config = resolve(name, overrides)
    task = task_of([0, 1] * 400 + [-1] * 23_000, backbone, (32, 32, 3))
    method = config.build_method()
    _, rehearsal = plan.choose_batches(config, method, task)
    steps = plan.choose_steps(config, method, rehearsal, 0)
    return rehearsal.stages, schedule.stage_steps(rehearsal.stages, steps)


def test_on_an_accelerator_the_configs_plan_the_papers_run(monkeypatch):
    monkeypatch.setattr(runtime, "on_cpu", lambda: False)
    stages, lengths = planned("wad/cifar10", "wrn-28-2", steps="paper")
    assert lengths == [700 * 743, 9000]
    assert stages[0].backbone == build_backbone("resnet-18")
    assert schedule.round_starts(stages[1], 9000) == list(range(0, 9000, 1500))
    assert [stream.size for stage in stages for stream in stage.streams] == [32, 32, 32]
    assert planned("wad/cifar100", "wrn-28-2", steps="paper")[1] == [2000 * 743, 12_000]
    assert planned("wad/cifar10", "wrn-28-2")[1] == [120_000, 9000]
    assert planned("wad/cifar10", "small")[0][0].backbone is None


@pytest.mark.parametrize("name", ["wad/cifar10", "wad/mnist"])
def test_on_a_cpu_the_teacher_is_small_and_the_run_short(name):
    stages, lengths = planned(name, "small")
    images = sum(n * stage.images_per_step for n, stage in zip(lengths, stages, strict=True))
    assert stages[0].backbone is None
    assert images == pytest.approx(700_000, rel=0.01)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("wad")
    return out, jaxossl.fit(**open_set(), **TINY, steps=200, out=out)


@pytest.mark.slow
def test_a_run_learns_detects_and_records_its_promotions(finished):
    out, predictor = finished
    test = json.loads((out / "metrics.json").read_text())["test"]
    assert test["accuracy"] > 0.95 and test["auroc"] > 0.9
    promoted = storage.load(out / PROMOTIONS)
    assert np.bincount(promoted["round"]).tolist() == [0, 7, 4, 1]
    truth = promoted["row"] % 5
    assert (truth < 3).any() and (promoted["label"] == truth)[truth < 3].all()

    images = shapes(np.arange(10) % 5, 9)
    taught = storage.load(out / teacher.FILE)["teacher"]
    both = np.concatenate([images, open_set()["labeled"][0]]) / 255
    z = np.array(jax.jit(Model.__call__)(taught, both)["projection"])
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    for model in (predictor, out):
        scores = jaxossl.predict(model, images)["unknown_score"]
        np.testing.assert_allclose(scores, -(z[:10] @ z[10:].T).max(axis=1), atol=1e-5)


@pytest.mark.slow
def test_a_run_with_a_reused_teacher_resumes_exactly(finished, tmp_path, monkeypatch):
    settings = {**open_set(), **TINY, "steps": 60, "teacher": str(finished[0])}
    whole = jaxossl.fit(**settings)
    promote_best = Wad.promote_best

    def fail_in_round_two(self, run):
        if run.index == 2:
            raise TimeoutError
        promote_best(self, run)

    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(Wad, "promote_best", fail_in_round_two)
        jaxossl.fit(**settings, out=tmp_path, checkpoint_seconds=0)
    monkeypatch.setattr(Wad, "begin", None)  # a resumed run never begins again
    resumed = jaxossl.fit(**settings, out=tmp_path)
    jax.tree.map(np.testing.assert_array_equal, whole.model.variables, resumed.model.variables)
    assert (tmp_path / teacher.FILE).read_bytes() == (finished[0] / teacher.FILE).read_bytes()


@pytest.mark.slow
def test_the_papers_form_trains_with_a_memory_bank_and_random_embeddings(tmp_path):
    paper = dict(resolve("wad/cifar10", {}).settings)
    options = {"teacher_loss": "nce", "embed": "random", "score": "softmax", "steps": 40}
    predictor = jaxossl.fit(**open_set(), **paper | TINY | options, out=tmp_path)
    stored = storage.load(tmp_path / teacher.FILE)["teacher"]
    assert stored.variables["constants"]["scaling"]["mean"] == 0.5
    images = shapes([0, 1, 2]) / 255
    np.testing.assert_array_equal(jaxossl.load(tmp_path).logits(images), predictor.logits(images))
