"""The benchmarks still run. Nothing here is timed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parents[2] / "benchmarks"
SCRIPTS = sorted({path.name for path in FOLDER.glob("*.py")} - {"common.py", "absent_gpu.py"})


def run(script, *arguments):
    pytest.importorskip("torch")
    command = [sys.executable, FOLDER / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_starts(script):
    done = run(script, "--help")
    assert done.stdout.startswith("usage:"), done.stderr


def test_both_sides_of_the_embedding_benchmark_agree(tmp_path):
    """It also fails if a script's name hides a package that transformers looks for."""
    pytest.importorskip("transformers")
    for number, photo in enumerate(load_sample_images().images):
        Image.fromarray(photo).save(tmp_path / f"{number}.png")
    done = run("embedding.py", tmp_path)
    if "could not be fetched" in done.stderr:
        pytest.skip("needs DINOv2 from Hugging Face")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["least_cosine"] > 0.999
