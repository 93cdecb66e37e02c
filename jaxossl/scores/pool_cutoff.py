"""A cutoff for runs with too few held-out labels, read off the pool's own scores."""

import numpy as np
from jaxtyping import Float

from jaxossl.scores.cutoff import Cutoff
from jaxossl.scores.otsu import otsu

KEEP = 0.95
Scores = Float[np.ndarray, " images"]


def weighted_cutoff(pool_scores: Scores, known: Scores) -> Cutoff:
    """The score that 95% of the pool stays under, each image counting by its chance to be known."""
    threshold = np.quantile(pool_scores, KEEP, weights=known + 1e-12, method="inverted_cdf")
    return Cutoff(float(threshold), "the pool's scores")


def pool_cutoff(pool_scores: Scores, labeled_scores: Scores) -> Cutoff:
    """Where the pool has a second, higher mode, only the lower one counts as known.

    Labeled images score lower than new known ones, since the model was fitted to them. So their
    cutoff serves as a floor, and alone only where there is no pool.
    """
    floor = float(np.quantile(labeled_scores, KEEP, method="weibull"))
    if len(pool_scores) == 0:
        return Cutoff(floor, "the training labels' scores")
    cutoff = weighted_cutoff(pool_scores, lower_mode(pool_scores))
    return Cutoff(max(cutoff.threshold, floor), cutoff.source)


def lower_mode(scores: Scores) -> Scores:
    """Each score's chance of belonging to the lower of two Gaussians; 1 if they make one mode."""
    x = np.asarray(scores, np.float64)
    lower = (x <= otsu(x)).astype(float)
    if len(x) < 50 or lower.all():
        return np.ones(len(x))

    def densities(at: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * (at - means[:, None]) ** 2 / variance) * shares[:, None] + 1e-300

    for _ in range(50):
        weights = np.stack([lower, 1 - lower])
        shares, means = weights.mean(axis=1), weights @ x / weights.sum(axis=1)
        variance = (weights * (x - means[:, None]) ** 2).sum() / len(x) + 1e-12
        low, high = densities(x)
        lower = low / (low + high)
    between = densities(np.linspace(*means, 50)).sum(axis=0)
    has_dip = (
        between
        < np.minimum(np.maximum.accumulate(between), np.maximum.accumulate(between[::-1])[::-1])
    ).any()
    return lower if has_dip else np.ones(len(x))
