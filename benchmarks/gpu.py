"""Runs every GPU measurement of docs/results.md inside 20 minutes. One JSON line each.

    python benchmarks/gpu.py cifar10.npz --out runs/gpu

It needs the torch extra and torchvision. A measurement that fails or overruns its time is reported
as such, and the rest go on. `--only` takes a part, for a machine with a shorter limit.
`--rehearse` runs everything at a toy size, which a CPU can do.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
TOTAL_SECONDS = 20 * 60
PARTS = ["start-up", "sieve-5-minutes", "step", "sieve-1-minute", "screening", "paf"]
START_UP = """
import sys, time; began = time.perf_counter()
from common import random_task
from jaxossl.methods.sieve import Sieve
from jaxossl.training.rehearsal import Rehearsal
task = random_task(sys.argv[1], 20_000)
next(Rehearsal(task, Sieve().stages(task)).runners())
print({"seconds_to_the_end_of_the_first_chunk": round(time.perf_counter() - began, 1)})
"""
VIEWS_AND_DEVICES = """
import dataclasses, sys, jax, numpy as np, jaxossl
from jaxossl.data import open_source
from jaxossl.evaluation.metrics import measure
model, data = jaxossl.load(sys.argv[1]), np.load(sys.argv[2])
names = data["class_names"][data["y_test"]]
test = model.read(open_source((data["x_test"], names), True))
figures = measure(dataclasses.replace(model, mirror=False).score(test))
x = data["x_test"][:64] / np.float32(255)
here = np.asarray(model.logits(x))
with jax.default_device(jax.devices("cpu")[0]):
    difference = float(np.abs(model.logits(x) - here).max())
print({"one_view": [figures["accuracy"], figures["auroc"]], "logits_off_on_a_cpu": difference})
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="CIFAR-10 as an .npz; see docs/protocols.md")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    deadline, data, out = time.monotonic() + TOTAL_SECONDS, args.data.resolve(), args.out.resolve()
    wide, quick = ("small", "small") if args.rehearse else ("wrn-28-2", "small-128")
    cache = {
        "JAXOSSL_CACHE": str(out / "cache"),
        "PYTHONPATH": os.pathsep.join([str(HERE), *sys.path]),
    }

    def measure(name, limit, *arguments):
        if name.partition(",")[0] not in args.only:
            return
        limit = max(1, min(limit, deadline - time.monotonic()))
        command = [sys.executable, *map(str, arguments)]
        began = time.monotonic()
        try:
            done = subprocess.run(
                command, env=os.environ | cache, capture_output=True, text=True, timeout=limit
            )
            result = {"output": done.stdout.strip()}
            result["failed" if done.returncode else "log"] = done.stderr[-800:]
        except subprocess.TimeoutExpired:
            result = {"failed": f"not done after {limit:.0f} s"}
        seconds = round(time.monotonic() - began)
        print(json.dumps({"measurement": name, "seconds": seconds, **result}), flush=True)

    def train(name, minutes, *flags):
        length = (
            ["--steps", 20, "--set", "pool_size=500"] if args.rehearse else ["--minutes", minutes]
        )
        source = "paf/cifar10", "--data", data, "--out", out / name
        measure(name, 60 * minutes + 90, "-m", "jaxossl", "train", *source, *length, *flags)

    for state in ("cold", "cached"):
        measure(f"start-up, {state}", 90, "-c", START_UP, wide)
    train("sieve-5-minutes", 5, "--method", "sieve", "--backbone", wide)
    run = out / "sieve-5-minutes"
    measure(f"{run.name}, one view and on a CPU", 60, "-c", VIEWS_AND_DEVICES, run, data)
    # Compiling `tuned` alone takes over four minutes on an H100.
    measure("step", 480, HERE / "step.py", "--backbone", wide, "--torch", "usual", "tuned")
    toy = ["--rehearse"] if args.rehearse else []
    train("sieve-1-minute", 1, "--method", "sieve", "--backbone", quick)
    measure("screening", 90, HERE / "screening.py", *toy)
    train("paf", max(1, np.floor((deadline - time.monotonic() - 45) / 6) / 10), "--backbone", wide)


if __name__ == "__main__":
    main()
