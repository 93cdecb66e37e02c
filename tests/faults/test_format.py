"""A stored run of format 1 must keep opening. Never write it again: add a run for each new format.

It is `supervised` with the backbone small-2, on the synthetic images of tests/helpers.py.
"""

import shutil
from pathlib import Path

import numpy as np

import jaxossl
from jaxossl.data import read_table
from jaxossl.training.checkpoints import Checkpoints
from tests.faults.toy import assert_close

STORED = Path(__file__).with_name("format-1")


def test_a_run_of_format_1_predicts_what_it_did_when_it_was_written():
    found, stored = jaxossl.predict(STORED, STORED / "pool.npz"), read_table(STORED / "pool.csv")
    assert list(found["label"]) == stored["label"] and len(set(stored["label"])) == 3
    assert [str(flag).lower() for flag in found["is_unknown"]] == stored["is_unknown"]
    for column in ("confidence", "unknown_score"):
        assert_close(found[column], np.array(stored[column], float), 1e-4)


def test_its_checkpoint_holds_the_models_weights(tmp_path):
    saved = Checkpoints(shutil.copytree(STORED / "checkpoints", tmp_path / "copy"), 0).latest()
    assert_close(saved["state"]["average"], jaxossl.load(STORED).model.variables)
