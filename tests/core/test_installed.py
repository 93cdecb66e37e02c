"""The second tier: the package as it is installed, and real training."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import jaxossl
from tests.data.stock_tfds import prepare_stock_mnist

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_and_the_configs_work_outside_the_checkout(source, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (target,) = tmp_path.glob("*.whl")
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", tmp_path / "site", target], check=True
    )

    def python(*arguments):
        env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=env, text=True
        )

    script = "from jaxossl.runs.config import *; print(SHIPPED, resolve('paf/cifar10', {}).method)"
    assert python("-c", script).split() == [str(tmp_path / "site/jaxossl/configs"), "paf"]
    assert "labels alone" in python(tmp_path / "site/bin/jaxossl", "demo", "--out", "run")
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["test"]["accuracy"] > metrics["labels_only"]["accuracy"]
    assert metrics["test"]["auroc"] >= 0.9


def test_a_protocol_trains_through_a_stock_tfds_data_set(tmp_path, monkeypatch):
    pytest.importorskip("tensorflow")
    prepare_stock_mnist(tmp_path, monkeypatch)
    settings = {"backbone": "small-8", "steps": 200, "batch_scale": 0.25, "pool_size": 300}
    jaxossl.fit(config="paf/mnist", out=tmp_path / "run", **settings)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["test"]["accuracy"] > 0.6  # chance is 1/6
    assert metrics["pool"]["auroc"] is not None
