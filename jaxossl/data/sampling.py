"""Drawing a protocol's labeled set and pool."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np

from jaxossl.data.datasets import Dataset, known_classes, open_dataset, open_unknown_sources
from jaxossl.data.protocol import OUTLIERS, Protocol
from jaxossl.data.source import Source, concatenate
from jaxossl.data.split_files import read_split
from jaxossl.data.splits import Split
from jaxossl.errors import InputError


def protocol_split(protocol: Protocol, seed: int, data: str | Path | None = None) -> Split:
    """Draw the split for `seed`. `data`, an .npz or a folder, replaces the TFDS data set.

    Each draw has its own random stream, so the labeled images are the same at every mismatch,
    and the pools of two mismatches share as many images as they can.
    """
    dataset = open_dataset(protocol, None if data is None else Path(data).expanduser())
    outliers = [_test_outliers(name, protocol, dataset) for name in protocol.test_outliers or ()]
    thinned = partial(_thin_outliers, protocol, len(dataset.test))
    if protocol.split_file is None:
        test = concatenate([dataset.test, *map(thinned, outliers)])
        return _draw(protocol, replace(dataset, test=test), seed)
    # A split file may list any of the outliers, so they are thinned only after it is read.
    split = read_split(protocol, replace(dataset, test=concatenate([dataset.test, *outliers])))
    return replace(split, test=None if split.test is None else thinned(split.test))


def _test_outliers(name: str, protocol: Protocol, dataset: Dataset) -> Source:
    alone = replace(protocol, unknown_sources=(name,), test_outliers=None)
    if not len(source := open_unknown_sources(alone, dataset)):
        raise InputError(f"{name} holds no images. Remove it from protocol.test_outliers.")
    return source.with_labels(np.broadcast_to(OUTLIERS + name, len(source)))


def _thin_outliers(protocol: Protocol, most: int, test: Source) -> Source:
    """`test` with at `most` so many outliers of each source: the same ones for every seed."""
    kept = np.ones(len(test), bool)
    for name in protocol.test_outliers or ():
        rows = np.flatnonzero(test.labels == OUTLIERS + name)
        kept[np.random.default_rng(0).permutation(rows)[most:]] = False
    return test.select(kept)


def _draw(protocol: Protocol, dataset: Dataset, seed: int) -> Split:
    classes = known_classes(protocol, dataset)
    train, labels = dataset.train, dataset.train.labels
    assert labels is not None
    known_rng, unknown_rng, order_rng = np.random.default_rng(seed).spawn(3)

    is_known = np.isin(labels, classes)
    known = known_rng.permutation(np.flatnonzero(is_known))
    is_labeled = _choose_labeled(protocol, labels[known], classes)
    left = known[~is_labeled]
    if protocol.unknown_sources:
        unknown = open_unknown_sources(protocol, dataset)
    else:
        unknown = train.select(~is_known & (labels != ""))

    known_count, unknown_count = pool_counts(protocol, len(left), len(unknown))
    drawn = unknown.select(unknown_rng.permutation(len(unknown))[:unknown_count])
    pool = concatenate([train.select(left[:known_count]), drawn])
    pool = pool.select(order_rng.permutation(len(pool)))  # a position must not tell the truth
    labeled = train.select(np.sort(known[is_labeled]))
    test = dataset.test.select(dataset.test.labels != "")
    return Split.of(classes, labeled, pool, test)


def _choose_labeled(protocol: Protocol, labels: np.ndarray, classes: tuple[str, ...]) -> np.ndarray:
    """Mark the first of the shuffled known-class images, in each class or over all of them."""
    chosen = np.zeros(len(labels), bool)
    members = {name: np.flatnonzero(labels == name) for name in classes}
    rarest = min(classes, key=lambda name: len(members[name]))
    available, budget = len(members[rarest]), protocol.labels_per_class
    if available < (budget or 1):
        lower = f"Set it to at most {available}, or remove" if available else "Remove"
        raise InputError(
            f"protocol.labels_per_class is {budget}, but class {rarest!r} has only {available} "
            f"training images. {lower} {rarest!r} from protocol.known_classes."
        )
    if budget is not None:
        chosen[np.concatenate([rows[:budget] for rows in members.values()])] = True
        return chosen
    chosen[: round(Fraction(str(protocol.label_share)) * len(labels))] = True
    if missed := [name for name, rows in members.items() if not chosen[rows].any()]:
        raise InputError(
            f"protocol.label_share={protocol.label_share} gives class {missed[0]!r} no label with "
            "this seed. Raise it, or set protocol.labels_per_class."
        )
    return chosen


def pool_counts(protocol: Protocol, known_left: int, unknown_left: int) -> tuple[int, int]:
    """How many known and unknown images the pool takes, of those available."""
    size = protocol.pool_size
    if protocol.mismatch is None:
        unknown = protocol.unknown_count or 0
        known = known_left if size is None else size - unknown
    else:
        # Exact, because in floats ceil(9200 * 0.8 / (1 - 0.8)) is one too many.
        mismatch = Fraction(str(protocol.mismatch))
        if size is not None:
            unknown = round(size * mismatch)
            known = size - unknown
        elif mismatch == 1:
            known, unknown = 0, known_left
        else:
            known, unknown = known_left, math.ceil(known_left * mismatch / (1 - mismatch))
    if known > known_left or unknown > unknown_left:
        setting = "unknown_count" if protocol.mismatch is None else "mismatch"
        raise InputError(
            f"With {setting} {getattr(protocol, setting)} the pool needs {known:,} known and "
            f"{unknown:,} unknown images, but the data has {known_left:,} and {unknown_left:,} "
            f"left. {_remedy(size, known_left, unknown_left)}"
        )
    return known, unknown


def _remedy(size: int | None, known_left: int, unknown_left: int) -> str:
    total = known_left + unknown_left
    if size is None:
        return f"Choose a mismatch of at most {1000 * unknown_left // max(total, 1) / 1000}."
    if size > total:
        return f"Lower protocol.pool_size, to {total} at the most."
    low = math.ceil(Fraction(1000 * max(0, size - known_left), size)) / 1000
    high = 1000 * min(size, unknown_left) // size / 1000
    return f"Choose a mismatch from {low} to {high}, or lower protocol.pool_size."
