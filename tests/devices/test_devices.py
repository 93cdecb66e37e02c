"""Virtual CPU devices. Each count needs a process of its own."""

import re
import shutil

import jax
import numpy as np
import pytest

import jaxossl
from jaxossl import runtime, storage
from jaxossl.data import open_source, read_table
from jaxossl.frozen import embed_source
from jaxossl.methods.paf import Paf
from jaxossl.models.backbones import build_backbone
from jaxossl.models.pretrained import load_pretrained
from jaxossl.models.tiles import _compiled
from jaxossl.training.step import compile_chunk
from jaxossl.training.trainer import Trainer
from tests.devices.test_hosts import spy
from tests.faults.processes import Process
from tests.faults.toy import assert_close, curves, outcome, toy_task, toy_trainer
from tests.frozen.test_embedding import directly
from tests.helpers import open_set
from tests.pretrained.tiny import write_dinov2

pytestmark = pytest.mark.slow


def train_toy(folder, devices, chunk_steps=None):
    assert jax.device_count() == devices
    trainer = toy_trainer(folder, task=toy_task(bool(chunk_steps)), chunk_steps=chunk_steps)
    storage.save(outcome(trainer.train()), folder / "outcome")


def test_any_device_count_gives_one_run_and_resumes_another_counts_checkpoint(tmp_path):
    Process(train_toy, tmp_path / "1", 1, float32=True).ends()
    Process(train_toy, tmp_path / "4", 4, devices=4).ends()
    Process(train_toy, tmp_path / "4 chunked", 4, 5, devices=4).ends()
    shutil.rmtree(tmp_path / "4" / "checkpoints" / "24")
    for devices in (1, 2):
        folder = shutil.copytree(tmp_path / "4", tmp_path / f"4 then {devices}")
        (folder / "outcome").unlink()
        Process(train_toy, folder, devices, devices=devices, float32=True).ends()
        assert curves(folder)[:8] == curves(tmp_path / "4")[:8]

    expected = storage.load(tmp_path / "1" / "outcome")
    for name in ("4", "4 chunked", "4 then 1", "4 then 2"):
        found = storage.load(tmp_path / name / "outcome")
        np.testing.assert_array_equal(found["memory"]["visits"], expected["memory"]["visits"])
        assert_close(found, expected, 1e-4)


def fit_paf(folder):
    settings = {"method": "paf", "backbone": "small-8", "steps": 4, "batch_scale": 0.1}
    jaxossl.fit(**open_set(pool=37), **settings, out=folder)


def test_paf_scores_37_images_alike_on_one_and_four_devices(tmp_path):
    scores = []
    for devices in (1, 4):
        Process(fit_paf, tmp_path / str(devices), devices=devices, float32=True).ends()
        table = read_table(tmp_path / str(devices) / "pool.csv")
        assert table["path"] == [str(row) for row in range(37)]
        scores.append(np.array([table["confidence"], table["unknown_score"]], float))
    assert_close(scores[1], scores[0], 2e-3)
    losses = [[entry["loss"] for entry in curves(tmp_path / name)] for name in "14"]
    assert_close(losses[1], losses[0], 1e-4)


def logits_of(images, tile, model):
    return model(images)["logits"]


def count_work(path):
    """The arithmetic that one device does for a step, and for scoring a tile."""
    task = toy_task(backbone=build_backbone("small-8"))
    trainer = Trainer(task, Paf().stages(task)[:1], 100)
    learner, state = trainer.learners[0], trainer.first_state()
    rows = trainer.sampler(state).draw(0, 1)
    step = compile_chunk(learner).lower(state, rows, tuple(map(task.take, rows)), 1)
    model = runtime.replicate(learner.model(state))
    scan = _compiled(logits_of, jax.jit, runtime.mesh(), True)
    tile = scan.lower(task.take(np.arange(256) % 60), 0, (model,), ())
    storage.save([program.compile().cost_analysis()["flops"] for program in (step, tile)], path)


def test_each_of_four_devices_does_about_a_quarter_of_the_work(tmp_path):
    for devices in (1, 4):
        Process(count_work, tmp_path / str(devices), devices=devices, float32=True).ends()
    shares = np.divide(storage.load(tmp_path / "4"), storage.load(tmp_path / "1"))
    assert (shares < 0.3).all(), shares


def embed_37_images(folder):
    pretrained = load_pretrained(folder, 12)
    pixels = np.random.default_rng(0).integers(256, size=(37, 12, 12, 3), dtype=np.uint8)
    programs = spy(jax.stages.Compiled, "__call__", lambda program, *_: program)
    found = embed_source(open_source(pixels, labeled=False), pretrained)
    assert_close(found.images, directly(pretrained, pixels), 1e-5)
    # Threads launch batches at once, in no fixed order, so devices must not wait for each other.
    assert not re.search("all-gather|all-reduce|all-to-all|collective", programs[0].as_text())
    storage.save(sum(program.cost_analysis()["flops"] for program in programs), folder / "work")


def test_each_of_four_devices_embeds_about_a_quarter_of_the_images(tmp_path):
    work = []
    for devices in (1, 4):
        write_dinov2(folder := tmp_path / str(devices), seed=devices)
        Process(embed_37_images, folder, env={"JAXOSSL_CACHE": str(folder)}, devices=devices).ends()
        work.append(storage.load(folder / "work"))
    assert work[1] < 0.35 * work[0]  # three batches a device, where one device has ten
