"""Sieve beside `supervised` on pools that break simpler filters. One JSON line a run.

    python benchmarks/sieve_stress.py mnist.npz --set backbone=small-16 --set steps=800

The first six classes of the .npz are known. Every pool has at most 6,000 images.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

import jaxossl
from jaxossl.runs.config import parse_assignments

KNOWN, POOL, TEST = 6, 6000, 3000


def other_camera(images, rng):
    """Lower contrast on a lighter ground, with sensor noise."""
    return np.uint8(np.clip(0.5 * images + 90 + rng.normal(0, 20, images.shape), 0, 255))


def any_way_up(images, rng):
    """Turned and mirrored at random, like aerial or microscope images."""
    moves = rng.integers(8, size=len(images))
    turned = [np.rot90(image, move % 4) for image, move in zip(images, moves, strict=True)]
    return np.stack([x[:, ::-1] if move > 3 else x for x, move in zip(turned, moves, strict=True)])


CASES = {
    "mixed": {},
    "clean": {"mismatch": 0},
    "mostly-unknown": {"mismatch": 0.8},
    "unseen-at-test": {"unknown_in_pool": (6, 7)},
    "long-tail": {"tail": 20},
    "other-camera": {"pool_change": other_camera},
    "no-upright": {"change": any_way_up},
}


def draw(arrays, labels_per_class, rng, mismatch=0.3, tail=1, unknown_in_pool=None, **changes):
    order = rng.permutation(len(arrays["y_train"]))
    images, labels = arrays["x_train"][order], arrays["y_train"][order]
    chosen = np.concatenate([np.flatnonzero(labels == k)[:labels_per_class] for k in range(KNOWN)])
    rest = np.setdiff1d(np.arange(len(labels)), chosen)
    known, unknown = rest[labels[rest] < KNOWN], rest[labels[rest] >= KNOWN]
    known = known[rng.random(len(known)) < float(tail) ** (-labels[known] / (KNOWN - 1))]
    if unknown_in_pool:
        unknown = unknown[np.isin(labels[unknown], unknown_in_pool)]
    pool = np.r_[known[: round(POOL * (1 - mismatch))], unknown[: round(POOL * mismatch)]]
    test = rng.permutation(len(arrays["y_test"]))[:TEST]

    change = changes.get("change", lambda images, rng: images)
    pool_change = changes.get("pool_change", change)
    return labels[pool], {
        "labeled": (change(images[chosen], rng), labels[chosen]),
        "unlabeled": pool_change(images[pool], rng),
        "test": (pool_change(arrays["x_test"][test], rng), arrays["y_test"][test]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="an .npz with x_train, y_train, x_test and y_test")
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    parser.add_argument("--methods", nargs="+", default=["sieve", "supervised"])
    parser.add_argument("--labels", type=int, default=20, help="for each class")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()
    arrays, settings = dict(np.load(args.data)), parse_assignments(args.set)

    for case in args.cases:
        truth, data = draw(arrays, args.labels, np.random.default_rng(args.seed), **CASES[case])
        for method in args.methods:
            with tempfile.TemporaryDirectory() as out:
                model = jaxossl.fit(**data, out=out, method=method, seed=args.seed, **settings)
                metrics = json.loads(Path(out, "metrics.json").read_text())
            pool = model.predict(data["unlabeled"])
            row = {key: metrics["test"][key] for key in ("accuracy", "auroc", "known_rejected")}
            row |= {
                "true_share": np.mean(truth >= KNOWN),
                "share": metrics["pool"]["unknown_share"],
            }
            if case == "long-tail":
                rarest = (pool["label"] == str(KNOWN - 1)) & ~pool["is_unknown"]
                row["rarest_found_over_true"] = rarest.sum() / np.sum(truth == KNOWN - 1)
                row["commonest_rejected"] = pool["is_unknown"][truth == 0].mean()
            rounded = {key: value and round(float(value), 3) for key, value in row.items()}
            print(json.dumps({"case": case, "method": method, **rounded}), flush=True)


if __name__ == "__main__":
    main()
