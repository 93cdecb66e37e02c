"""The benchmarks still run. Nothing here is timed."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parents[2] / "benchmarks"
HELPERS = {"common.py", "absent_gpu.py", "situations.py"}
SCRIPTS = sorted({path.name for path in FOLDER.glob("*.py")} - HELPERS)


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


HLO = """
%sliced (all: f32[25,10], at: s32[]) -> f32[1,10] {
  %all = f32[25,10]{1,0} parameter(0)
  %at = s32[] parameter(1)
  ROOT %one = f32[1,10]{1,0} dynamic-slice(%all, %at, %at), dynamic_slice_sizes={1,10}
}

%step (state: (f32[25,10], s32[])) -> (bf16[10], pred[3]) {
  %state = (f32[25,10]{1,0}, s32[]) parameter(0)
  %images = f32[25,10]{1,0} get-tuple-element(%state), index=0
  %index = s32[] get-tuple-element(%state), index=1
  %batch = f32[1,10]{1,0} fusion(%images, %index), kind=kLoop, calls=%sliced
  ROOT %result = (bf16[10]{0}, pred[3]{0}) custom-call(%batch, %batch), custom_call_target="any"
}

ENTRY %main (x: u8[7]) -> u8[7] {
  %x = u8[7]{0} parameter(0)
  %loop = (f32[25,10]{1,0}, s32[]) while(%x), condition=%more, body=%step
  ROOT %y = u8[7]{0} copy(%x)
}
"""


def test_the_counts_of_a_program_are_those_worked_out_by_hand():
    count = runpy.run_path(str(FOLDER / "absent_gpu.py"))["kernels_and_bytes"]
    assert count(HLO) == (1, 7 + 7)
    assert count(HLO, in_loop=True) == (2, (40 + 4 + 40) + (40 + 20 + 3))
