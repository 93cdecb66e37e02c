"""The chance that a known image gets the right label, from the margin of its logits.

The model is (1 − ε)·sigmoid(α + β·margin), averaged over a grid of ε, α and β by how well each
explains the held-out labels. A margin is taken relative to the usual one, as each method's logits
have a scale of their own.
"""

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit, softmax

Margins = Float[np.ndarray, " _images"]
MARGINS = np.r_[0, np.geomspace(0.02, 8, 60)]  # at which the result is tabled, relative to usual
# ε stands for confident mistakes and wrong labels.
FLOORS, FLOOR_PRIOR = np.array([0.001, 0.02, 0.1]), np.array([0.8, 0.12, 0.08])
OFFSETS, SLOPES = np.linspace(-2.4, 1.2, 13), np.geomspace(0.3, 30, 25)


def chance_right(margins: Margins, right: Bool[np.ndarray, " _images"]) -> Margins:
    """The chance at each of `MARGINS`, from the held-out labels' relative margins and outcomes."""
    floor, offset, slope = (x[..., None] for x in np.meshgrid(FLOORS, OFFSETS, SLOPES, indexing="ij"))
    curves = (1 - floor) * expit(offset + slope * MARGINS)
    log_prior = -0.5 * ((offset + 0.2) / 0.6) ** 2 - 0.5 * (np.log(slope / 4.5) / 0.7) ** 2
    log_prior = log_prior[..., 0] + np.log(FLOOR_PRIOR)[:, None, None]

    bins = np.digitize(margins, (MARGINS[1:] + MARGINS[:-1]) / 2)
    hits, misses = (np.bincount(bins[rows], minlength=len(MARGINS)) for rows in (right, ~right))
    log_likelihood = np.log(curves) @ hits + np.log1p(-curves) @ misses
    return np.tensordot(softmax(log_prior + log_likelihood), curves, 3)
