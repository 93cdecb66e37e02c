"""Finds labeled images that nearly copy each other, such as video frames or augmented exports.

A held-out label stands in for a new image. With a copy among the other labels it looks far more
familiar than a new image does, so copies are held out together and count as one.
"""

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int

from jaxossl.vectors import nearest

CLASSMATES = 20  # of each label, which are searched for its copies
# Two labels are copies if their distance is below any of these shares.
OF_CLASSMATES = 0.4  # of the distance to their more distant classmates
OF_POOL = 0.8  # of the distance between the closest images in the pool nearby
WELL_WITHIN_POOL = 0.2  # of the same, even if the whole class lies so close: it is one video
OF_CLASS = 0.1  # of the usual distance within a class, which finds the frames of long videos
POOL_COPY = 0.02  # the largest distance at which a pool image is a copy
Vectors = Float[np.ndarray, "_images width"]


def copy_groups(
    labeled: Vectors, labels: Int[np.ndarray, " labeled"], pool: Vectors
) -> Int[np.ndarray, " labeled"]:
    """Each label's group, numbered from 0. A chain of copies is one group, within one class.

    All vectors have unit length, and a distance is 1 − cosine.
    """
    usual = usual_distance(labeled, labels)
    limits = np.full(len(labels), max(OF_CLASS * usual, 1e-5))

    # A pool that is much sparser than the labels says nothing about how close those may lie.
    if len(pool) > max(CLASSMATES, len(labels) / 3):
        to_pool, closest = nearest(labeled, pool, 1)
        used, back = np.unique(closest, return_inverse=True)
        among_pool = nearest(pool[used], pool, 2)[0][back.ravel(), 1]
        nearby = np.minimum(to_pool[:, 0], among_pool)
        # Labels from a tidier source all lie closer than the pool's images, and are no copies.
        modest = np.minimum(OF_POOL * nearby, 0.6 * usual)
        limits = np.max([limits, modest, WELL_WITHIN_POOL * nearby], axis=0)

    pairs = []
    for rows in _classes(labels):
        # Each label's first neighbour is itself.
        gaps, others = nearest(labeled[rows], labeled[rows], CLASSMATES + 1)
        distant = gaps[:, min(CLASSMATES, int(np.ceil(0.75 * (len(rows) - 1))))]
        limit = np.maximum(limits[rows], OF_CLASSMATES * distant)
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
    sets = [rows[:50] for rows in _classes(labels) if len(rows) > 1] or [
        np.arange(len(labels))[:50]
    ]
    among = [(1 - labeled[rows] @ labeled[rows].T)[np.triu_indices(len(rows), 1)] for rows in sets]
    # A high quantile, since many of the pairs may be copies.
    return float(np.median([np.quantile(distances, 0.75) for distances in among]))


def first_of_each(groups: Int[np.ndarray, " labeled"]) -> Bool[np.ndarray, " labeled"]:
    """One label of each group, which stands for it."""
    return np.isin(np.arange(len(groups)), np.unique(groups, return_index=True)[1])


def _classes(labels: np.ndarray) -> list[np.ndarray]:
    return [np.flatnonzero(labels == k) for k in np.unique(labels)]
