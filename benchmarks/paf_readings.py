"""Compares readings of PAF on a validation split, which is cut from a data set's training images.

    python benchmarks/paf_readings.py paf/mnist mnist.npz --set backbone=small-16 --set steps=1000

Prints one JSON line a reading. The data set's test images are never used.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

import jaxossl
from jaxossl.runs.config import parse_assignments

LITERAL = {"space": "projection", "perturbation": "jitter", "views": 1, "otsu_scale": "linear"}
READINGS = {
    "probabilities": {"space": "probabilities"},
    "supervised": {"method": "supervised"},
    "probabilities, SGD": {"space": "probabilities", "muon": False},
    "literal": LITERAL | {"muon": False, "glyph_views": False},
    "projection": {"space": "projection"},
    "features": {"space": "features"},
    "projection, consistency on kept": {"space": "projection", "consistency_on": "kept"},
    "probabilities, jitter": {"space": "probabilities", "perturbation": "jitter"},
}
VALIDATION = 3000


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("data", help="an .npz with x_train and y_train")
    parser.add_argument("--only", nargs="+", default=READINGS, choices=READINGS)
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()

    arrays = dict(np.load(args.data))
    order = np.random.default_rng(0).permutation(len(arrays["y_train"]))
    for name in "xy":
        shuffled = arrays[f"{name}_train"][order]
        arrays[f"{name}_test"], arrays[f"{name}_train"] = np.split(shuffled, [VALIDATION])
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "validation.npz")
        np.savez(data, **arrays)
        for name in args.only:
            out, settings = Path(scratch, name), READINGS[name] | parse_assignments(args.set)
            jaxossl.fit(config=args.config, data=data, out=out, **settings)
            result = json.loads((out / "metrics.json").read_text())["test"]
            figures = {key: round(result[key], 4) for key in ("accuracy", "auroc")}
            print(json.dumps({"reading": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
