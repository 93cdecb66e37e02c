"""A cutoff for runs with too few held-out labels, read off the pool's own scores."""

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jaxossl.calibration.cutoff import FEWEST_HELD_OUT, KEEP, Cutoff, calibrated_cutoff
from jaxossl.calibration.otsu import otsu

SOURCE = "the pool's scores"
Scores = Float[np.ndarray, " images"]


def few_labels_cutoff(held_out: Scores, known_pool: Scores) -> Cutoff | None:
    """The cutoff from the held-out scores or, if those are few, from pool images that look known.

    `known_pool` lacks the known images that were mistaken for unknown ones, so its cutoff tends to
    be too low. The held-out scores therefore set a floor. Returns None if both sets are too small.
    """
    if len(held_out) >= FEWEST_HELD_OUT or len(known_pool) < FEWEST_HELD_OUT:
        return calibrated_cutoff(held_out) if len(held_out) else None
    # Of ten or more, the highest may be an odd image that would let every unknown one in.
    floor = np.sort(held_out)[: -1 if len(held_out) >= 10 else None]
    return Cutoff(float(np.max([np.quantile(known_pool, KEEP), *floor])), SOURCE)


def pool_cutoff(pool_scores: Scores, labeled_scores: Scores) -> Cutoff:
    """Cut between the pool's two modes or, if it has only one, at its 95th percentile.

    Known images have a long tail of high scores, so the cut is where the higher mode is 20 times
    as likely as the lower. The model was fitted to the labeled images, so they score lower than new
    known ones. Their cutoff is therefore only a floor, unless there is no pool.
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
    for _ in range(50):  # expectation-maximisation, started from Otsu's split
        weights = np.stack([1 - upper, upper]) + 1e-12
        low, high = means = weights @ x / weights.sum(axis=1)
        variance = (weights * (x - means[:, None]) ** 2).sum() / len(x) + 1e-12 * x.var()
        scale, prior = (high - low) / variance, np.log(weights[1].sum() / weights[0].sum())
        shift = prior - scale * (low + high) / 2
        upper = expit(scale * x + shift)
    # Two Gaussians also fit one skewed mode well, so the histogram must show a dip: a bin that is
    # clearly lower than the highest bin on each side of it.
    counts, _ = np.histogram(x, 10, (low - variance**0.5, high + variance**0.5))
    peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    return (scale, shift) if (counts < 0.85 * peaks - 2 * np.sqrt(peaks)).any() else None
