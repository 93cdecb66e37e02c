"""Otsu's threshold, as T2T and PAF use it."""

import numpy as np
from numpy.typing import ArrayLike

BINS = 256


def otsu(scores: ArrayLike) -> float:
    """The centre of the last bin below the cut that best separates `scores` into two groups.

    Scores that are all equal cannot be cut, and give that value.
    """
    values = np.asarray(scores, np.float64)
    if np.ptp(values) == 0:
        return float(values.flat[0])
    counts, edges = np.histogram(values, BINS)
    centres = (edges[:-1] + edges[1:]) / 2
    below, below_sum = np.cumsum(counts)[:-1], np.cumsum(counts * centres)[:-1]
    above, above_sum = values.size - below, counts @ centres - below_sum
    return float(centres[np.argmax(below * above * (below_sum / below - above_sum / above) ** 2)])
