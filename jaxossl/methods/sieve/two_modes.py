"""Finds a gap in the pool's scores, which guides screening where few labels are held out."""

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jaxossl.calibration.otsu import otsu


def two_modes(scores: Float[np.ndarray, " images"]) -> tuple[float, float] | None:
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
