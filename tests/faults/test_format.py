"""Stored runs must keep opening. Never write one again: add a run for each new format.

All have the backbone small-2 and the synthetic images of tests/helpers.py. format-1 and format-2
are finished runs of `supervised`. format-1-stopped is a run of `sieve` by jaxossl 0.2.0, which
SIGTERM stopped before its last refresh. Its folder `unbroken` has the results of the same command
without the stop.
"""

import logging
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxossl
from jaxossl import storage
from jaxossl.data import read_table
from jaxossl.runs.record import FORMAT, read_record
from jaxossl.training.checkpoints import Checkpoints, saved_steps
from tests.faults.toy import assert_close, curves

HERE = Path(__file__).parent
every_format = pytest.mark.parametrize("stored", [HERE / f"format-{n + 1}" for n in range(FORMAT)])


def assert_predicts(run, images, table, tolerance):
    found, stored = jaxossl.predict(run, images), read_table(table)
    assert list(found["label"]) == stored["label"] and len(set(stored["label"])) == 3
    for column in ("confidence", "unknown_score"):
        assert_close(found[column], np.array(stored[column], float), tolerance)
    return [str(flag).lower() for flag in found["is_unknown"]], stored["is_unknown"]


@every_format
def test_a_stored_run_predicts_what_it_did_when_it_was_written(stored):
    flags, stored_flags = assert_predicts(stored, stored / "pool.npz", stored / "pool.csv", 1e-4)
    assert flags == stored_flags


@every_format
def test_its_checkpoint_holds_the_models_weights(stored, tmp_path):
    saved = Checkpoints(shutil.copytree(stored / "checkpoints", tmp_path / "copy"), 0).latest()
    assert_close(saved["state"]["ema"], jaxossl.load(stored).model.variables)


def test_checkpoints_of_format_1_give_way_to_newer_ones(tmp_path):
    folder = shutil.copytree(HERE / "format-1" / "checkpoints", tmp_path / "copy")
    checkpoints = Checkpoints(folder, 0)
    tree = checkpoints.latest()
    for step, left in ((151, [151, 150]), (152, [152, 151])):
        checkpoints.save(step, tree)
        assert saved_steps(folder) == left
    assert_close(Checkpoints(folder, 0).latest(), tree)


@pytest.mark.slow
def test_a_stopped_run_of_format_1_resumes_to_the_result_of_an_unbroken_one(tmp_path, caplog):
    run = shutil.copytree(HERE / "format-1-stopped", tmp_path / "run")
    images, unbroken = (run / "labeled.npz", run / "pool.npz"), run / "unbroken"
    settings = {"method": "sieve", "backbone": "small-2", "steps": 60, "batch_scale": 0.125}
    with jax.default_matmul_precision("highest"), caplog.at_level(logging.INFO, "jaxossl"):
        model = jaxossl.fit(*images, out=run, **settings)
    assert "Resuming from step 52." in caplog.text

    # The tolerance is for eight steps on another CPU or version of JAX.
    expected = storage.load(unbroken / "model.safetensors")
    assert_close(model.model.variables, expected.model.variables, 1e-3)
    # The scores are the same. The cutoff is set at the end, so by this version.
    assert_predicts(run, run / "pool.npz", unbroken / "pool.csv", 1e-2)
    losses = [[entry["loss"] for entry in curves(folder)] for folder in (run, unbroken)]
    assert_close(*losses, 1e-3)
    # An older jaxossl would take the new checkpoints for damaged ones.
    assert read_record(run)["run"]["format"] == FORMAT
