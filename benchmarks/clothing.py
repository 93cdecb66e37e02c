"""Quality of the frozen mode on the clothing photos, beside two baselines, as a Markdown table.

    python benchmarks/clothing.py PHOTOS

PHOTOS holds train/CLASS/*.jpg of Alexey Grigorev's clothing-dataset-small.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from jaxossl.data import open_source
from jaxossl.frozen import embed_source, fit_frozen
from jaxossl.models.pretrained import DEFAULT_BACKBONE, load_pretrained

PHOTOS_PER_CLASS = 150
REFERENCE_KNOWN = ("dress", "longsleeve", "pants", "shirt", "shoes", "t-shirt")
POOLS = (
    "As it comes",
    "Clean",
    "10% unknown",
    "90% unknown",
    "All unknown",
    "Long tail, 20:1",
    "Other unknowns at test",
    "3 labels a class",
    "10% wrong labels",
    "10 answers of `unknown`",
)


@dataclass
class Split:
    """Row numbers of the photos. `truth` numbers the known classes from 0, and the others -1."""

    truth: np.ndarray
    labeled: np.ndarray
    labels: np.ndarray
    pool: np.ndarray
    declared_unknown: np.ndarray
    test: np.ndarray


def draw_split(classes: np.ndarray, known: list[str], kind: str, seed: int) -> Split:
    """Label 10 photos of each known class, halve the rest into pool and test, thin them."""
    rng = np.random.default_rng(seed)
    truth = np.array([known.index(name) if name in known else -1 for name in classes])
    labeled, pools, tests = [], {}, {}
    for name in np.unique(classes):
        rows = rng.permutation(np.flatnonzero(classes == name))
        if name in known:
            labeled += list(rows[: 3 if kind == "3 labels a class" else 10])
            rows = rows[10:]
        pools[name], tests[name] = np.array_split(rows, 2)

    others = list(rng.permutation([name for name in pools if name not in known]))
    if kind == "Long tail, 20:1":
        for name, share in zip(
            rng.permutation(list(pools)), np.geomspace(1, 0.05, len(pools)), strict=True
        ):
            for rows_of in (pools, tests):
                rows_of[name] = rows_of[name][: round(share * len(rows_of[name]))]
    if kind == "Other unknowns at test":
        for index, name in enumerate(others):
            del (pools if index % 2 else tests)[name]
    pool = rng.permutation(np.concatenate(list(pools.values())))
    inside, outside = pool[truth[pool] >= 0], pool[truth[pool] < 0]
    if kind in ("Clean", "10% unknown"):
        outside = outside[: 0 if kind == "Clean" else len(inside) // 9]
    if kind in ("90% unknown", "All unknown"):
        inside = inside[: 0 if kind == "All unknown" else len(outside) // 9]
    pool = np.concatenate([outside, inside])

    labels = truth[labeled]
    if kind == "10% wrong labels":
        wrong = rng.choice(len(labels), len(labels) // 10, replace=False)
        labels[wrong] = (labels[wrong] + rng.integers(1, len(known), len(wrong))) % len(known)
    declared = np.arange(len(pool)) < (10 if kind == "10 answers of `unknown`" else 0)
    return Split(
        truth, np.array(labeled), labels, pool, declared, np.concatenate([*tests.values()])
    )


def class_choices(classes: np.ndarray, seed: int) -> list[list[str]]:
    """One random choice each of 3, 4, ... 8 known classes."""
    rng = np.random.default_rng(seed)
    return [list(rng.choice(np.unique(classes), count, replace=False)) for count in range(3, 9)]


def measure(features: np.ndarray, split: Split, seed: int) -> dict[str, float]:
    """One run's figures, as fractions. The truth of pool and test is read only after the fit."""
    features = features / np.linalg.norm(features, axis=1, keepdims=True)
    labeled, test = features[split.labeled], features[split.test]
    fit = fit_frozen(labeled, split.labels, features[split.pool], split.declared_unknown, seed)
    logits, scores = fit.apply(test)
    chances = (
        LogisticRegression(C=100, max_iter=1000).fit(labeled, split.labels).predict_proba(test)
    )

    truth, share = split.truth[split.test], (split.truth[split.pool] < 0).mean()
    known, kept = truth >= 0, scores <= fit.cutoff.threshold
    auroc, nearest = (roc_auc_score(~known, s) for s in (scores, -(test @ labeled.T).max(1)))
    return {
        "accuracy": (logits.argmax(1) == truth)[known].mean(),
        "regression": (chances.argmax(1) == truth)[known].mean(),
        "confidence": scipy.special.softmax(logits[known], axis=1).max(1).mean(),
        "auroc": auroc,
        "softmax": roc_auc_score(~known, -chances.max(1)),
        "nearest": nearest,
        "behind": auroc < nearest,
        "kept": kept[known].mean(),
        "rejected": 1 - kept[~known].mean(),
        "share": share,
        "estimate": fit.share.estimate,
        "low": fit.share.low,
        "high": fit.share.high,
        "covered": fit.share.low <= share <= fit.share.high,
    }


COLUMNS = {
    "Accuracy (regression)": "{accuracy:.1f} ({regression:.1f})",
    "Confidence": "{confidence:.0f}",
    "AUROC (softmax, nearest)": "{auroc:.1f} ({softmax:.1f}, {nearest:.1f})",
    "Runs behind nearest": "{behind:.0f}",
    "Known kept": "{kept:.1f}",
    "Unknown rejected": "{rejected:.0f}",
    "Share: true, estimate (interval)": "{share:.0f}, {estimate:.0f} ({low:.0f}–{high:.0f})",
    "Covered": "{covered:.0f}",
}


def table_row(name: str, runs: list[dict[str, float]]) -> str:
    means = {key: 100 * np.mean([run[key] for run in runs]) for key in runs[0]}
    return f"| {name} | " + " | ".join(cell.format(**means) for cell in COLUMNS.values()) + " |"


def embed_photos(photos: Path, backbone: str = DEFAULT_BACKBONE) -> tuple[np.ndarray, np.ndarray]:
    """The features and class names of the first photos, by name, of each training class."""
    folders = sorted((photos / "train").iterdir())
    files = [file for folder in folders for file in sorted(folder.iterdir())[:PHOTOS_PER_CLASS]]
    embedded = embed_source(open_source(files, labeled=False), load_pretrained(backbone))
    return embedded.images, np.array([files[row].parent.name for row in embedded.kept])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--reference-only", action="store_true")
    options = parser.parse_args()

    features, classes = embed_photos(options.photos, options.backbone)
    print("| Pool | " + " | ".join(COLUMNS) + " |\n" + "|---" * (len(COLUMNS) + 1) + "|")
    for kind in ("Reference split", *(() if options.reference_only else POOLS)):
        runs = [
            measure(features, draw_split(classes, known, kind, seed), seed)
            for seed in range(options.seeds)
            for known in (class_choices(classes, seed) if kind in POOLS else [[*REFERENCE_KNOWN]])
        ]
        print(table_row(kind, runs), flush=True)


if __name__ == "__main__":
    main()
