"""Which feature vectors are alike: groups of them, a varied order, and close pairs."""

import warnings
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int, UInt8
from threadpoolctl import threadpool_limits

from jaxossl.vectors import ANY_LENGTH, unit

Directions = Float[np.ndarray, "images width"]  # of length 1, or zero
Sketches = UInt8[np.ndarray, "_images 32"]

MAX_GROUPS = 12
APART = 1.15  # groups stay apart if their images are this many times as far apart as within one
SKETCH_BITS = 256


def directions(features: np.ndarray, centre: np.ndarray | float = 0.0) -> Directions:
    """Unit vectors from `centre`. Without centring, what all images share makes cosines high."""
    return unit(np.nan_to_num(np.asarray(features, np.float32) - centre), ANY_LENGTH)


def evenly(rows: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of the rows, evenly spaced from the first to the last."""
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).round().astype(int)]


def group(points: Directions) -> list[Int[np.ndarray, " _members"]]:
    """The rows of each group, largest first: k-means with too many groups, which then merge."""
    if not len(points):
        return []
    parts = _k_means(points, min(3 * MAX_GROUPS, 1 + len(points) // 6))
    sizes = np.array([len(part) for part in parts], float)
    sums = np.array([points[part].sum(axis=0) for part in parts], float)
    while len(parts) > 1:
        # Mean cosine distances between the images of two groups, and on the diagonal, within one.
        own = np.diag(sizes)
        distance = 1 - (sums @ sums.T - own) / np.maximum(np.outer(sizes, sizes) - own, 1)
        # A few images can lie close by chance, and a tight group is not worth splitting.
        within = np.diag(distance) * (1 + 1 / sizes) + 0.03
        apart = distance / np.sqrt(np.outer(within, within)) + np.diag(np.full(len(parts), np.inf))
        first, second = sorted(np.unravel_index(apart.argmin(), apart.shape))
        if apart[first, second] > APART and len(parts) <= MAX_GROUPS:
            break
        parts[first] = np.union1d(parts[first], parts.pop(second))
        sizes[first], sums[first] = sizes[first] + sizes[second], sums[first] + sums[second]
        sizes, sums = np.delete(sizes, second), np.delete(sums, second, axis=0)
    return sorted(_reassign(points, directions(sums)), key=len, reverse=True)


def _k_means(points: Directions, count: int) -> list[np.ndarray]:
    from sklearn.cluster import KMeans  # slow to import, and `report` never needs it
    from sklearn.exceptions import ConvergenceWarning

    # With several threads, the order of the sums varies, and so might the groups.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # copies leave some clusters empty
        return _members(KMeans(count, n_init=1, random_state=0).fit_predict(points))


def _reassign(points: Directions, centres: Directions) -> list[np.ndarray]:
    """The groups after two rounds of moving each image to the centre of highest cosine."""
    for _ in range(2):
        parts = _members((points @ centres.T).argmax(axis=1))
        centres = directions(np.array([points[part].sum(axis=0) for part in parts]))
    return parts


def _members(clusters: Int[np.ndarray, " images"]) -> list[np.ndarray]:
    return [np.flatnonzero(clusters == number) for number in np.unique(clusters)]


def varied(points: Directions, priority: Float[np.ndarray, " images"]) -> Iterator[int]:
    """Every row once. The next has the most priority times distance to all those before it."""
    distances = (1 - points @ points.T).clip(1e-6)
    weight, nearest = np.array(priority, float), np.full(len(points), 2.0)
    for _ in points:
        yield (row := int((weight * nearest).argmax()))
        weight[row], nearest = -1, np.minimum(nearest, distances[row])


def sketch(vectors: Float[np.ndarray, "images width"]) -> Sketches:
    """SimHash: a bit for each fixed random plane. Two differ in proportion to their angle."""
    planes = np.random.default_rng(0).standard_normal((vectors.shape[1], SKETCH_BITS), np.float32)
    return np.packbits(vectors @ planes > 0, axis=1)


def closest(
    queries: Sketches, references: Sketches, before: np.ndarray | int
) -> Int[np.ndarray, " queries"]:
    """For each query, the closest reference in the rows below `before`, or -1 if none is close.

    Comparing all pairs would take quadratic time. Sorting brings close sketches together, so
    this sorts them by several runs of their bits, and compares only neighbours (Charikar, 2002).
    """
    best, fewest = np.full(len(queries), -1), np.full(len(queries), SKETCH_BITS // 4)
    query_words, reference_words = queries.view(np.uint64), references.view(np.uint64)
    for start in range(0, SKETCH_BITS // 8, 2):
        run = np.arange(start, start + 8)
        query_keys, keys = (
            sketches.take(run, axis=1, mode="wrap").view(">u8").ravel().astype(np.uint64)
            for sketches in (queries, references)
        )
        order = keys.argsort(kind="stable")  # stable: the first of many equals is the earliest
        places = np.searchsorted(keys[order], query_keys)
        for offset in range(-4, 4):
            rows = order.take(places + offset, mode="clip")
            differing = np.bitwise_count(query_words ^ reference_words[rows]).sum(axis=1, dtype=int)
            better = (differing < fewest) & (rows < before)
            best[better], fewest[better] = rows[better], differing[better]
    return best
