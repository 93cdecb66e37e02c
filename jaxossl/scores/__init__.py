"""Unknown scores and cutoffs, as plain functions over logits or over any callable."""

from typing import TYPE_CHECKING

from jaxossl import lazy
from jaxossl.calibration.cutoff import calibrated_cutoff
from jaxossl.calibration.otsu import otsu
from jaxossl.scores.confidence import (
    doubt,
    energy,
    margin,
    max_softmax,
    max_softmax_score,
    top_probability,
)
from jaxossl.scores.perturbation import confidence_variance, fixed_views, instability, mean_margin

if TYPE_CHECKING:
    from jaxossl.calibration.calibrate import estimate_share

# It imports SciPy, which would slow the start of `predict`.
__getattr__ = lazy.exports("jaxossl.calibration", estimate_share="calibrate")
__all__ = [
    "calibrated_cutoff",
    "confidence_variance",
    "doubt",
    "energy",
    "estimate_share",
    "fixed_views",
    "instability",
    "margin",
    "max_softmax",
    "max_softmax_score",
    "mean_margin",
    "otsu",
    "top_probability",
]
