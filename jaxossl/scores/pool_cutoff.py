"""A cutoff for runs with too few held-out labels, read off the pool's own scores."""

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit

from jaxossl.scores.cutoff import Cutoff
from jaxossl.scores.otsu import otsu

KEEP, SOURCE = 0.95, "the pool's scores"
Scores = Float[np.ndarray, " images"]


def known_part_cutoff(pool_scores: Scores, known: Bool[np.ndarray, " images"]) -> Cutoff:
    """The score that 95% of the pool's `known` images stay under; of all, if there are none."""
    return Cutoff(
        float(np.quantile(pool_scores[known] if known.any() else pool_scores, KEEP)), SOURCE
    )


def pool_cutoff(pool_scores: Scores, labeled_scores: Scores) -> Cutoff:
    """Cuts below a second, higher mode of the pool; without one, at its 95th percentile.

    Known images have a long tail of high scores, so the cut is where the higher mode is 20 times
    as likely. Labeled images score lower than new known ones, since the model was fitted to them:
    their cutoff serves as a floor, and alone only where there is no pool.
    """
    floor = float(np.quantile(labeled_scores, KEEP, method="weibull"))
    if len(pool_scores) == 0:
        return Cutoff(floor, "the training labels' scores")
    modes = two_modes(pool_scores)
    cut = (np.log(20) - modes[1]) / modes[0] if modes else np.quantile(pool_scores, KEEP)
    return Cutoff(max(float(cut), floor), SOURCE)


def two_modes(scores: Scores) -> tuple[float, float] | None:
    """Fit two Gaussians of one variance; the upper one has log-odds scale · score + shift.

    Returns (scale, shift), or None if the scores have a single mode.
    """
    x = np.asarray(scores, np.float64)
    upper = (x > otsu(x)).astype(float)
    if len(x) < 50 or not upper.any():
        return None
    for _ in range(50):
        weights = np.stack([1 - upper, upper]) + 1e-12
        low, high = means = weights @ x / weights.sum(axis=1)
        variance = (weights * (x - means[:, None]) ** 2).sum() / len(x) + 1e-12 * x.var()
        scale, prior = (high - low) / variance, np.log(weights[1].sum() / weights[0].sum())
        shift = prior - scale * (low + high) / 2
        upper = expit(scale * x + shift)
    # A skewed mode also fits two Gaussians well, so the scores themselves must show the dip.
    counts, _ = np.histogram(x, 10, (low - variance**0.5, high + variance**0.5))
    rims = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    return (scale, shift) if (counts < 0.85 * rims - 2 * np.sqrt(rims)).any() else None
