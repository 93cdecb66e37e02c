"""Small made-up findings whose truth is known."""

import json

import numpy as np

from jaxossl.calibration.cutoff import Cutoff
from jaxossl.calibration.share import Share
from jaxossl.data import ImageSet
from jaxossl.evaluation.scored import Comparison, Findings, Scored

CLASSES = ("cat", "dog", "fox")


def pictures(count, seed, size=16):
    """Distinct smooth colour images."""
    coarse = np.random.default_rng(seed).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)
    return coarse.repeat(size // 4, axis=1).repeat(size // 4, axis=2)


def scored(kinds, *, seed=0, classes=CLASSES, labeled=True, images=None, paths=None, **fields):
    """Kind k lies along axis k of the features. Kinds past the classes are unknown."""
    kinds = np.asarray(kinds, int)
    rng = np.random.default_rng(seed)
    width = len(classes) + 13
    features = (np.eye(width)[kinds] + 0.08 * rng.normal(size=(len(kinds), width))).astype("f4")
    names = np.array([*classes, *(f"new {number}" for number in range(13))])
    image_set = {
        "images": pictures(len(kinds), seed) if images is None else images,
        "paths": [str(row) for row in range(len(kinds))] if paths is None else paths,
        "labels": names[kinds] if labeled else None,
        "skipped": [],
        "files": None,
    }
    return Scored(
        images=ImageSet(**(image_set | fields)),
        classes=classes,
        threshold=0.5,
        logits=6 * features[:, : len(classes)],
        features=features,
        unknown_score=1 - features[:, : len(classes)].max(axis=1),
    )


def findings(**changes):
    pool = changes.pop("pool", None) or scored(np.arange(100) % 5, seed=2, labeled=False)
    defaults = {
        "method": "sieve",
        "backbone": "small",
        "labeled": scored(np.arange(30) % 3, seed=1),
        "pool": pool,
        "test": scored(np.arange(40) % 4, seed=3),
        "declared_unknown": np.zeros(len(pool.images), bool),
        "cutoff": Cutoff(0.5, "held-out labels", 0.88, 0.99),
        "share": Share(0.38, 0.3, 0.52),
        "held_out_accuracy": 0.9,
        "held_out_count": 20,
        "comparison": Comparison(
            on="test images", count=30, with_pool=1.0, labels_only=0.8, labels_only_auroc=0.7
        ),
        "steps": 200,
        "seconds": 12.345,
        "notes": (),
    }
    return Findings(**(defaults | changes))


HOSTILE = ("<script>document.title='ran'</script>", "=1+1", '"><img src=x> 猫' + "long" * 30)


def hostile_run(folder):
    """Findings that fill every section, with markup and formulas wherever a user's text goes."""
    labeled = scored(np.arange(30) % 3, seed=1, classes=HOSTILE, skipped=[HOSTILE[:2]])
    labeled.images.labels[0] = HOSTILE[2]
    paths = [f"{HOSTILE[row % 3]}{row}.png" for row in range(100)]
    files = [str(folder / f"{row}.png") for row in range(100)]
    pool = scored(np.arange(100) % 5, seed=2, classes=HOSTILE, paths=paths, files=files)
    test = scored(np.arange(40) % 4, seed=3, classes=HOSTILE)
    test.images.images[7] = pool.images.images[2]
    entries = [
        {"step": 50, "stage": HOSTILE[0], "seconds": 1, "loss": 2.0, HOSTILE[2]: float("nan")},
        {"step": 100, "stage": HOSTILE[0], "seconds": 2, "loss": 1.0, HOSTILE[2]: 0.5},
        {"step": 200, "stage": "second", "seconds": 3, "loss": 0.0},
    ]
    (folder / "history.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return findings(labeled=labeled, pool=pool, test=test, notes=HOSTILE, backbone=HOSTILE[0])
