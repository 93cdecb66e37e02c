"""Finds labeled images that nearly copy each other, such as video frames or augmented exports.

A held-out label stands in for a new image. With a copy among the other labels it looks far more
familiar than a new image does, so copies are held out together and count as one.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int

from jaxossl.vectors import nearest

CLASSMATES = 20  # of each label, which are searched for its copies
POOL_COPY = 0.02  # the largest distance at which a pool image is a copy
TIGHT_NOTE = (
    "The labeled images of each class are nearly the same. If they are frames of one video or "
    "copies of one image, new images will be flagged as unknown: add other images, or a pool."
)
Vectors = Float[np.ndarray, "_images width"]


class Limits(NamedTuple):
    """Two labels of a class are copies if their distance is below any of these shares.

    Attributes:
        classmates: Of the distance to their more distant classmates.
        usual: Of the usual distance within a class. It finds the frames of long videos.
        pool: Of the distance between the closest images in the pool nearby.
        loosely: Whether to raise the limit further where the pool shows that copies are there.
    """

    classmates: float
    usual: float
    pool: float
    loosely: bool


OF_FEATURES = Limits(0.4, 0.1, 0.2, True)
OF_PIXELS = Limits(0.08, 0.01, 0.2, False)  # distinct images can have much the same coarse pixels


def copy_groups(
    labeled: Vectors,
    labels: Int[np.ndarray, " labeled"],
    pool: Vectors,
    shares: Limits = OF_FEATURES,
) -> Int[np.ndarray, " labeled"]:
    """Each label's group, numbered from 0. A chain of copies is one group, within one class.

    All vectors have unit length, and a distance is 1 − cosine.
    """
    usual, classes = usual_distance(labeled, labels), _classes(labels)
    # Each label's first neighbour is itself.
    neighbours = [nearest(labeled[rows], labeled[rows], CLASSMATES + 1) for rows in classes]
    limits = np.full(len(labels), max(shares.usual * usual, 1e-5))

    # A pool that is much sparser than the labels says nothing about how close those may lie.
    if len(pool) > max(CLASSMATES, len(labels) / 3):
        to_pool, closest = nearest(labeled, pool, 1)
        used, back = np.unique(closest, return_inverse=True)
        nearby = np.minimum(to_pool[:, 0], nearest(pool[used], pool, 2)[0][back.ravel(), 1])
        limits = np.maximum(limits, shares.pool * nearby)
        if shares.loosely:
            # Above this, labels may just come from a tidier source than the pool.
            most = max(0.6 * usual, 0.25 * _between_classes(labeled, labels))
            limits = np.maximum(limits, np.minimum(0.8 * nearby, most))
            # Without copies, a few labels cannot lie closer together than a large pool's images.
            closest_labels = np.concatenate([gaps[:, 1:2].ravel() for gaps, _ in neighbours])
            close = closest_labels[closest_labels < min(0.85 * np.median(nearby), 0.65 * most)]
            if len(pool) > len(labels) and len(close) > len(labels) / 2:
                limits = np.maximum(limits, min(3 * np.median(close), most))

    pairs = []
    for rows, (gaps, others) in zip(classes, neighbours, strict=True):
        distant = gaps[:, min(CLASSMATES, int(np.ceil(0.75 * (len(rows) - 1))))]
        limit = np.maximum(limits[rows], shares.classmates * distant)
        first, place = np.nonzero(gaps < (limit[:, None] + limit[others]) / 2)
        pairs.append(rows[np.stack([first, others[first, place]])])
    first, second = np.concatenate(pairs, axis=1)
    links = scipy.sparse.coo_array((np.ones(len(first)), (first, second)), (len(labels),) * 2)
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1]


def unlike_labels(
    pool: Vectors, labeled: Vectors, labels: Int[np.ndarray, " labeled"]
) -> Int[np.ndarray, " kept"]:
    """The rows of the pool that copy no labeled image and no earlier row.

    Copies would fill each other's neighbourhoods. What counts as one shrinks where distinct labeled
    images lie close, as in embeddings with tight clusters.
    """
    limit = 1 - np.clip(0.04 * usual_distance(labeled, labels), 1e-6, POOL_COPY)
    keep = np.linalg.norm(pool, axis=1) > 0  # a row of zeros has no direction
    for start in range(0, len(pool), 1024):
        batch = pool[start : start + 1024]
        earlier = np.tril(batch @ pool[: start + 1024].T > limit, start - 1)
        keep[start : start + 1024] &= ~earlier.any(1) & ((batch @ labeled.T).max(1) <= limit)
    return np.flatnonzero(keep)


def usual_distance(labeled: Vectors, labels: Int[np.ndarray, " labeled"]) -> float:
    """Between two images of one class, or of any two where no class has a second label."""
    sets = [rows[:50] for rows in _classes(labels) if len(rows) > 1]
    sets = sets or [np.arange(len(labels))[:50]]
    among = [(1 - labeled[rows] @ labeled[rows].T)[np.triu_indices(len(rows), 1)] for rows in sets]
    # A high quantile, since many of the pairs may be copies.
    return float(np.median([np.quantile(distances, 0.75) for distances in among]))


def may_be_one_video(labeled: Vectors, labels: Int[np.ndarray, " labeled"]) -> bool:
    """Whether each class's labels are nearly one image. Only a pool could tell that for sure."""
    return usual_distance(labeled, labels) < 0.25 * _between_classes(labeled, labels)


def _between_classes(labeled: Vectors, labels: np.ndarray) -> float:
    firsts = labeled[np.unique(labels, return_index=True)[1][:50]]
    return float(np.median((1 - firsts @ firsts.T)[np.triu_indices(len(firsts), 1)]))


def first_of_each(groups: Int[np.ndarray, " labeled"]) -> Bool[np.ndarray, " labeled"]:
    """One label of each group, which stands for it."""
    return np.isin(np.arange(len(groups)), np.unique(groups, return_index=True)[1])


def _classes(labels: np.ndarray) -> list[np.ndarray]:
    return [np.flatnonzero(labels == k) for k in np.unique(labels)]
