"""How well the known-or-unknown decision holds for networks trained from scratch.

    python benchmarks/decisions_from_pixels.py mnist.npz

It runs on scikit-learn's digits, and on 4,000 of MNIST's at 12 pixels. Six digits are known.
"""

import argparse
from dataclasses import replace

import numpy as np
from decisions import figures, means
from PIL import Image
from situations import draw
from sklearn.datasets import load_digits

import jaxossl

# Each is a method, the labels a class, and a situation.
ROWS = {
    "sieve-5": ("sieve", 5, "As it comes"),
    "sieve-10": ("sieve", 10, "As it comes"),
    "clean": ("sieve", 5, "Clean pool"),
    "copies": ("sieve", 5, "Near-copies"),
    "source": ("sieve", 5, "tint + 2"),
    "supervised": ("supervised", 5, "As it comes"),
    "alone": ("supervised", 5, "No pool"),
    "fixmatch": ("fixmatch", 10, "As it comes"),
}
COLUMNS = {
    "Accuracy": "{accuracy:.1f}",
    "AUROC": "{auroc:.1f}",
    "Known rejected": "{rejected:.1f}",
    "Caught (of ideal)": "{caught:.0f} ({of_ideal:.0f})",
    "Share's error": "{share_error:.0f}",
    "Sure (right)": "{sure:.0f} ({right_if_sure:.1f})",
    "Blank flagged": "{blank:.0f}",
    "Told of source": "{told_of_source:.0f}",
}


def collections(mnist):
    digits, packed = load_digits(), np.load(mnist)
    small = [Image.fromarray(x[..., 0]).resize((12, 12)) for x in packed["x_test"][:4000]]
    return {
        "digits": (np.round(digits.images * 255 / 16).astype(np.uint8), digits.target),
        "mnist": (np.stack(small), packed["y_test"][:4000]),
    }


def situation_of(images, labels, kind, per_class, seed):
    """The other source is a scanner that shows faded ink on grey paper."""
    faded = (70 + images // 2).astype(np.uint8)
    collection = {"embeddings": images, "labels": labels, "tint": faded}
    if kind != "Near-copies":
        return draw(collection, kind, per_class, seed)
    once, rng = draw(collection, "As it comes", per_class, seed), np.random.default_rng(seed)
    frames = once.labeled.repeat(4, axis=0)
    frames = frames * rng.uniform(0.9, 1, (len(frames), 1, 1)) + rng.normal(0, 6, frames.shape)
    return replace(once, labeled=frames.clip(0, 255).astype(np.uint8), labels=once.labels.repeat(4))


def measure(situation, method, steps, seed):
    labeled, pool = (situation.labeled, situation.labels), situation.pool
    settings = {"method": method, "backbone": "small-16", "steps": steps, "seed": seed}
    model = jaxossl.fit(labeled, pool if len(pool) else None, **settings)
    said = model.predict(situation.test)
    outputs = said["unknown_score"], said["is_unknown"], said["label"].astype(int)
    found = figures(*outputs, said["p_correct"], situation.test_truth)

    noise = np.random.default_rng(seed).integers(0, 256, (20, *pool.shape[1:]))
    flat = np.linspace(0, 255, 5)[:, None, None] * np.ones(pool.shape[1:])
    found["blank"] = model.predict(np.uint8([*flat, *noise]))["is_unknown"].mean()
    found["told_of_source"] = any("source" in note for note in model.metrics["notes"])
    if (share := model.metrics["pool"]["unknown_share"]) is not None:
        found["share_error"] = abs(share - (situation.pool_truth < 0).mean())
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", help="An .npz with x_test and y_test.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    options = parser.parse_args()

    heads = ["Collection", "Method", "Labels", "Situation", *COLUMNS]
    print("| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    for method, per_class, kind in (ROWS[row] for row in options.only):
        for name, (images, labels) in collections(options.mnist).items():
            runs = [
                measure(situation_of(images, labels, kind, per_class, s), method, options.steps, s)
                for s in range(options.first_seed, options.first_seed + options.seeds)
            ]
            cells = [cell.format_map(means(runs)).replace("nan", "–") for cell in COLUMNS.values()]
            print(
                "| " + " | ".join([name, method, str(per_class), kind, *cells]) + " |", flush=True
            )


if __name__ == "__main__":
    main()
