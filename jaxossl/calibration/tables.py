"""A calibration as a model stores it: three curves, which NumPy and JAX can both look up."""

import numbers
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

from jaxossl.calibration.cutoff import KEEP, Cutoff
from jaxossl.errors import InputError
from jaxossl.storage import storable

X = TypeVar("X", bound=Any)  # a NumPy or a JAX array, and then the same kind
LOWEST_KEEP, HIGHEST_KEEP = 0.5, 0.999


@storable
@dataclass(frozen=True, eq=False)
class Calibration:
    """Each curve is a row of rising arguments, followed by rows of values.

    Attributes:
        source: What it rests on, in words for the user.
        cutoffs: By the share of known images to keep: the threshold, and the two ends of the 95%
            interval of the share that it does keep.
        known: By unknown score, the chance that an image is of a known class.
        right: By margin, the chance that a known image's label is right.
    """

    source: str
    cutoffs: Float[np.ndarray, "4 keeps"]
    known: Float[np.ndarray, "2 scores"]
    right: Float[np.ndarray, "2 margins"]

    def cutoff(self, keep: float) -> Cutoff:
        """The cutoff that aims to keep the share `keep` of known images."""
        threshold, low, high = (np.interp(keep, self.cutoffs[0], row) for row in self.cutoffs[1:])
        return Cutoff(float(threshold), self.source, float(low), float(high))

    def through(self, cutoff: Cutoff) -> "Calibration":
        """With a method's own cutoff at the usual `KEEP`, and the others in order around it."""
        keeps, thresholds = self.cutoffs[:2]
        low = np.where(keeps >= KEEP, cutoff.threshold, -np.inf)
        high = np.where(keeps <= KEEP, cutoff.threshold, np.inf)
        return replace(
            self, cutoffs=np.stack([keeps, thresholds.clip(low, high), *self.cutoffs[2:]])
        )

    def p_correct(self, logits: X, scores: X, is_blank: X | bool = False) -> X:
        """The chance that each image is of a known class, and that its label is right."""
        xp = scores.__array_namespace__()
        known, right = (curve.astype(np.float32) for curve in (self.known, self.right))
        chance = xp.interp(scores, *known) * xp.interp(margins(logits), *right)
        return xp.where(is_blank, 0, chance).astype(xp.float32)


def margins(logits: X) -> X:
    """How far the best class is ahead of the second."""
    best_two = logits.__array_namespace__().sort(logits, axis=-1)[..., -2:]
    return best_two[..., -1] - best_two[..., 0]


def check_keep(keep: object) -> None:
    if not (isinstance(keep, numbers.Real) and LOWEST_KEEP <= float(keep) <= HIGHEST_KEEP):
        raise InputError(
            f"keep is {keep!r}. Give the share of known images to keep, from {LOWEST_KEEP} to "
            f"{HIGHEST_KEEP}, such as 0.99."
        )
