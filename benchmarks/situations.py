"""The kinds of labels and pool that decisions.py draws from an embedded collection."""

from dataclasses import dataclass

import numpy as np

POOLS = (
    "As it comes",
    "Clean pool",
    "10% unknown",
    "90% unknown",
    "All unknown",
    "Long tail",
    "Other unknowns at test",
    "Small pool",
    "No pool",
)
LABELS = ("Near-copies", "One rare class", "10% wrong labels", "10 answers of unknown")
SOURCES = ("blur", "tint", "lines")
FROM_POOL = " + 2"  # after a source: two more labels a class come from the pool
SITUATIONS = (*POOLS, *LABELS, *SOURCES, *(source + FROM_POOL for source in SOURCES))
KNOWN_SHARE, TEST_SHARE, SMALL_POOL = 0.6, 0.3, 120


@dataclass
class Situation:
    """Embeddings and their truth, which numbers the known classes from 0 and the others below 0."""

    labeled: np.ndarray
    labels: np.ndarray
    pool: np.ndarray
    pool_truth: np.ndarray
    declared_unknown: np.ndarray
    test: np.ndarray
    test_truth: np.ndarray


def draw(collection, kind, per_class, seed):
    """Of each class, 30% is for testing. A known class then gives its labels. The rest is the pool.

    With one rare class, class 0 has 3 labels, or 1 beside classes with 2. The others have three
    times `per_class`, as far as half of their images allow.
    """
    rng = np.random.default_rng(seed)
    _, classes = np.unique(collection["labels"], return_inverse=True)
    count = classes.max() + 1
    known = round(KNOWN_SHARE * count)
    place = rng.permutation(count)
    truth = np.where(place < known, place, known - 1 - place)[classes]

    labeled, pools, tests = [], {}, {}
    for number in np.unique(truth):
        rows = rng.permutation(np.flatnonzero(truth == number))
        tests[number], rows = np.split(rows, [round(TEST_SHARE * len(rows))])
        size = per_class if number >= 0 else 0
        if kind == "One rare class" and number >= 0:
            size = min(3, per_class - 1) if number == 0 else min(3 * per_class, len(rows) // 2)
        pools[number], chosen = np.split(rows, [len(rows) - size])
        labeled.extend(chosen)

    source = kind.removesuffix(FROM_POOL)
    originals = collection["embeddings"]
    seen = collection[source] if source in SOURCES else originals
    features, labels = originals[labeled], truth[labeled]
    if kind.endswith(FROM_POOL):  # they stay in the pool, as answered images do
        more = np.concatenate([pools[number][:2] for number in range(known)])
        features, labels = np.concatenate([features, seen[more]]), np.r_[labels, truth[more]]
    if kind == "Near-copies":
        # Each label gets the changes that near-copies made to a random image of its class.
        copied = collection["copied"]
        lenders = [rng.choice(np.flatnonzero(truth[copied] == label)) for label in labels]
        copies = (features - originals[copied[lenders]])[:, None] + collection["copies"][lenders]
        features = np.concatenate([features, *copies.swapaxes(0, 1)])
        labels = np.tile(labels, 1 + copies.shape[1])
    if kind == "10% wrong labels":
        later = np.flatnonzero(np.diff(labels, prepend=-1) == 0)  # so each class keeps a label
        wrong = rng.choice(later, round(len(labels) / 10), replace=False)
        labels[wrong] = (labels[wrong] + rng.integers(1, known, len(wrong))) % known

    pool, test = _thinned(pools, tests, truth, kind, rng)
    declared = np.zeros(len(pool), bool)
    declared[np.flatnonzero(truth[pool] < 0)[: 10 if kind == "10 answers of unknown" else 0]] = True
    return Situation(features, labels, seen[pool], truth[pool], declared, seen[test], truth[test])


def _thinned(pools, tests, truth, kind, rng):
    """The rows of the pool and of the test set, from those of each class."""
    if kind == "Long tail":
        shares = np.geomspace(1, 1 / 20, len(pools))
        for number, share in zip(rng.permutation(list(pools)), shares, strict=True):
            for rows in (pools, tests):
                rows[number] = rows[number][: round(share * len(rows[number]))]
    if kind == "Other unknowns at test":
        for number in [number for number in pools if number < 0]:
            del (pools if number % 2 else tests)[number]
    pool = rng.permutation(np.concatenate(list(pools.values())))
    inside, outside = pool[truth[pool] >= 0], pool[truth[pool] < 0]
    pool = {
        "Clean pool": inside,
        "10% unknown": np.r_[inside, outside[: len(inside) // 9]],
        "90% unknown": np.r_[inside[: len(outside) // 9], outside],
        "All unknown": outside,
        "Small pool": pool[:SMALL_POOL],
        "No pool": pool[:0],
    }.get(kind, pool)
    return pool, np.concatenate(list(tests.values()))
