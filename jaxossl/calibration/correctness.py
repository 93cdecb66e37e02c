"""The chance that a known image gets the right label, from the margin of its logits.

The model is (1 − ε)·sigmoid(α + β·margin), averaged over a grid of ε, α and β by how well each
explains the held-out labels. A margin is taken relative to the usual one, as each method's logits
have a scale of their own.
"""

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit, softmax

from jaxossl.calibration.evidence import Evidence, finite
from jaxossl.calibration.tables import margins

Margins = Float[np.ndarray, " _images"]
MARGINS = np.r_[0, np.geomspace(0.02, 8, 60)]  # at which the result is tabled, relative to usual
# ε stands for confident mistakes and wrong labels.
FLOORS, FLOOR_PRIOR = np.array([0.001, 0.02, 0.1]), np.array([0.8, 0.12, 0.08])
MODEL_ERROR = 0.04  # a smaller difference in expected accuracy may be the curve's own error
OFFSETS, SLOPES = np.linspace(-2.4, 1.2, 13), np.geomspace(0.3, 30, 25)


def fit_correctness(
    evidence: Evidence, known: Float[np.ndarray, " pool"]
) -> tuple[Float[np.ndarray, "2 margins"], float | None]:
    """The chance of a right label by margin, and the accuracy on the pool's known images.

    Args:
        evidence: The held-out labels' logits are all that tells right from wrong.
        known: The chance that each pool image is known.
    """
    right, logits, final = evidence.right, evidence.held_out_logits, evidence.pool_logits
    in_folds = final if evidence.fold_logits is None else evidence.fold_logits
    of_labels = finite(margins(final[:0] if logits is None else logits))
    every = np.r_[finite(margins(in_folds)), of_labels]
    weights = np.r_[known, np.ones(len(right))] + 1e-9
    usual = (np.average(every, weights=weights) if len(every) else 0) + 1e-9
    curve = np.stack([usual * MARGINS, _chance_right(of_labels / usual, right)])
    if not len(right):
        return curve, None

    # The labels may be harder or easier than the pool's known images. Their margins show how much.
    expected, mix = np.interp(every, *curve), _class_mix(evidence)
    difference = np.average(expected, weights=weights) - mix @ expected[-len(right) :] / mix.sum()
    if not evidence.some_asked_for:  # then the labels should be a fair sample
        difference -= np.clip(difference, -MODEL_ERROR, MODEL_ERROR)
    accuracy = mix @ right / mix.sum() + difference
    # The final fit has more labels than a fold. Where the two differ, it is right more often, and
    # the more so the better they are.
    changed = known @ (in_folds.argmax(axis=1) != final.argmax(axis=1)) / (known.sum() + 1e-9)
    return curve, float(np.clip(accuracy + 0.65 * accuracy**2 * changed, 0, 1))


def _class_mix(evidence: Evidence) -> Float[np.ndarray, " held_out"]:
    """The labels' class weights, with classes of about one size in the pool taken as equal.

    A class that is often missed also looks smaller in the pool, which would flatter the accuracy.
    """
    counts = np.bincount(evidence.held_out_classes)[evidence.held_out_classes]
    sizes = evidence.class_weights * counts
    sizes /= np.median(sizes)
    return np.clip(1, sizes / 3, sizes * 3) / counts


def _chance_right(relative: Margins, right: Bool[np.ndarray, " _images"]) -> Margins:
    """The chance at each of `MARGINS`, from the held-out labels' relative margins and outcomes."""
    floor, offset, slope = (
        x[..., None] for x in np.meshgrid(FLOORS, OFFSETS, SLOPES, indexing="ij")
    )
    curves = (1 - floor) * expit(offset + slope * MARGINS)
    log_prior = -0.5 * ((offset + 0.2) / 0.6) ** 2 - 0.5 * (np.log(slope / 4.5) / 0.7) ** 2
    log_prior = log_prior[..., 0] + np.log(FLOOR_PRIOR)[:, None, None]

    bins = np.digitize(relative, (MARGINS[1:] + MARGINS[:-1]) / 2)
    hits, misses = (np.bincount(bins[rows], minlength=len(MARGINS)) for rows in (right, ~right))
    log_likelihood = np.log(curves) @ hits + np.log1p(-curves) @ misses
    return np.tensordot(softmax(log_prior + log_likelihood), curves, 3)
