"""Tells whether labels come from another source than the pool: another camera, light or pipeline.

An image's residual is its difference from its nearest pool images. Where the source is the same,
labels have residuals like the pool's own. Another source adds one direction to those of every
class. Unknown classes in the pool hardly matter, since they are not a label's nearest images.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit

from jaxossl.calibration.evidence import FEWEST_POOL
from jaxossl.calibration.near_copies import Vectors
from jaxossl.vectors import nearest, unit

NEIGHBOURS = 5
CONTROLS = 500  # pool images whose residuals show what is usual
NOTE = (
    "The pool seems to come from a different source than the labels, such as another camera or "
    "pipeline, unless it holds no known class at all. Known images may be flagged as unknown. "
    "Label two or more images of each class from the pool itself, and train again with those added."
)
SETTLED_NOTE = (
    "Some labeled images seem to come from another source than the pool. The cutoff rests on the "
    "{count:,} that are like the pool. More labels from the pool would make it firmer."
)


@dataclass(frozen=True)
class Sources:
    """Where the labels come from.

    Attributes:
        foreign: The labels from another source than the pool.
        like_pool: Those that best show how the pool's known images score: the labels from its own
            source if there are enough, and otherwise all.
        notes: Sentences for the user.
    """

    foreign: Bool[np.ndarray, " labeled"]
    like_pool: Bool[np.ndarray, " labeled"]
    notes: tuple[str, ...]


def compare_sources(
    labeled: Vectors,
    labels: Int[np.ndarray, " labeled"],
    groups: Int[np.ndarray, " labeled"],
    pool: Vectors,
) -> Sources:
    """From vectors of unit length. The pool is in random order, and holds no copies.

    Labels in one of the `groups` are near-copies, and count once.
    """
    first = np.unique(groups, return_index=True)[1]
    foreign = _is_foreign(labeled[first], labels[first], pool)
    native_count, foreign = int((~foreign).sum()), foreign[groups]
    if not foreign.any():
        return Sources(foreign, ~foreign, ())
    # Beside classmates from another source, two labels from the pool can pass for copies.
    if native_count > 2 and (~foreign).sum() > max(labels.max() + 1, 0.1 * len(first)):
        return Sources(foreign, ~foreign, (SETTLED_NOTE.format(count=native_count),))
    return Sources(foreign, np.ones_like(foreign), (NOTE,))


def _is_foreign(
    labeled: Vectors, labels: np.ndarray, pool: Vectors
) -> Bool[np.ndarray, " labeled"]:
    """Which labels are unlike the pool in a way that their classes share."""
    if len(pool) < FEWEST_POOL:
        return np.zeros(len(labels), bool)
    residuals, controls = _residuals(labeled, pool), _own_residuals(pool)
    # Each label is measured along the direction that other classes show, so noise adds nothing.
    offsets = np.zeros(len(labels))
    for part in np.unique(labels % 4):
        inside = labels % 4 == part
        direction = residuals[~inside].mean(0) - controls.mean(0)
        usual = controls @ direction
        offsets[inside] = (residuals[inside] @ direction - usual.mean()) / (usual.std() + 1e-12)
    # Labels of classes that the pool lacks also share a direction, away from it. So the test must
    # also pass where each class counts by how much of the pool is closest to it.
    counts = np.bincount(labels)
    closest = labels[nearest(pool[:CONTROLS], labeled, 1)[1][:, 0]]
    weights = (np.bincount(closest, minlength=len(counts)) / counts)[labels] / len(closest)
    # The first term lets a slight difference pass, and the second one chance.
    if min(offsets.mean(), weights @ offsets) < 0.6 + 3 / len(labels) ** 0.5:
        return np.zeros(len(labels), bool)
    return _in_upper_group(offsets)


def moved_to_pool(labeled: Vectors, pool: Vectors) -> Vectors:
    """The labels from another source, less the direction that sets them apart from the pool."""
    usual = _own_residuals(pool).mean(0)
    for _ in range(4):  # the nearest pool images change as the labels move
        labeled = unit(labeled - (_residuals(labeled, pool).mean(0) - usual))
    return labeled


def pool_holds_classes(moved: Vectors, labels: Int[np.ndarray, " labeled"], pool: Vectors) -> bool:
    """Whether the moved labels' nearest pool images differ between classes as the labels do.

    A pool of unknown classes alone also looks like another source, but fails this.
    """
    members = labels == np.unique(labels)[:, None]
    ours, theirs = (
        members @ (x - x.mean(axis=0)) / members.sum(axis=1, keepdims=True)
        for x in (moved, moved - _residuals(moved, pool))
    )
    return bool((ours * theirs).sum() > 0.52 * (ours * ours).sum())


def _residuals(images: Vectors, pool: Vectors) -> Vectors:
    return images - pool[nearest(images, pool, NEIGHBOURS)[1]].mean(axis=1)


def _own_residuals(pool: Vectors) -> Vectors:
    others = nearest(pool[:CONTROLS], pool, NEIGHBOURS + 1)[1][:, 1:]
    return pool[:CONTROLS] - pool[others].mean(axis=1)


def _in_upper_group(offsets: Float[np.ndarray, " labeled"]) -> Bool[np.ndarray, " labeled"]:
    """Fit two Gaussians. The lower is the standard one, which labels from the pool would follow."""
    upper = (offsets >= np.median(offsets)).astype(float)
    for _ in range(20):
        mean = np.average(offsets, weights=upper)
        variance = max(1, np.average((offsets - mean) ** 2, weights=upper))
        share = (upper.sum() + 1) / (len(upper) + 2)
        log_ratio = (offsets**2 - (offsets - mean) ** 2 / variance - np.log(variance)) / 2
        upper = expit(log_ratio + np.log(share / (1 - share))) * (offsets > 0) + 1e-9
    return upper > 0.5
