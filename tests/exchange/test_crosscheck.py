import json

import numpy as np
import pytest
from typer.testing import CliRunner

from jaxossl.cli import app
from jaxossl.crosscheck import PARTS, crosscheck
from jaxossl.crosscheck.table import Table
from jaxossl.errors import RunError
from jaxossl.methods import losses

TINY = {"depth": 10, "width": 1, "teacher_width": 4, "image_size": 8, "batch_size": 2}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_a_difference_is_relative_to_the_largest_value_and_nothing_passes_by_default():
    table = Table()
    table.compare("a", "near", {"w": np.array([1.0, -200.01])}, {"w": np.array([1, -200])}, 1e-4)
    table.compare("a", "far", [1.0, 2.001], [1.0, 2.0], 1e-4)
    table.compare("a", "NaN", np.nan, 1.0, None)
    table.compare("a", "zeros", 0.0, 0.0, 1e-4)
    assert table[0].difference == pytest.approx(5e-5)
    assert [row.quantity for row in table.failed] == ["far", "NaN", "zeros"]


@pytest.mark.slow
def test_both_sides_agree(torch):
    options = [f"--{key.replace('_', '-')}={value}" for key, value in TINY.items()]
    result = CliRunner().invoke(app, ["crosscheck", "--json", *options])
    assert result.exit_code == 0, (result.stdout, result.exception)
    rows = json.loads(result.stdout)
    assert {row["part"] for row in rows} == set(PARTS)
    assert sum(row["quantity"].startswith("loss") for row in rows) == 7


@pytest.mark.slow
def test_free_runs_agree_in_float64(torch):
    table = crosscheck(**TINY, float64=True, parts=["paf"])
    assert not table.failed
    assert table[-1].quantity == "weights after 20 steps" and table[-1].difference < 1e-6


@pytest.mark.slow
def test_a_fault_on_either_side_fails_its_own_rows_and_the_command(torch, monkeypatch):
    from jaxossl.crosscheck import paf_reference

    right = losses.sharpened_divergence
    monkeypatch.setattr(losses, "sharpened_divergence", lambda a, b, t: right(a, b, t + 0.05))
    monkeypatch.setattr(paf_reference, "WEIGHT_DECAY", 0.0)
    table = crosscheck(**TINY, parts=["paf"])
    expected = ["loss: pseudo_label", "gradients", "change in 20 steps, same gradients"]
    assert [row.quantity for row in table.failed] == expected

    monkeypatch.setattr("jaxossl.crosscheck.crosscheck", lambda **_: table)
    result = CliRunner().invoke(app, ["crosscheck"])
    assert isinstance(result.exception, RunError) and result.stdout.count("FAILED") == 3
