"""The cutoff between known and unknown images, from the scores of held-out known images."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxossl.storage import storable

KEEP = 0.95  # the share of known images that a cutoff aims to keep
HELD_OUT = "held-out labels"  # the `source` of a calibrated cutoff
FEWEST_HELD_OUT = 19  # with fewer scores, even the highest keeps under 95% of known images


@storable
@dataclass(frozen=True)
class Cutoff:
    """An image is unknown when its score is above `threshold`.

    Attributes:
        source: Where the threshold comes from, in words for the user.
        kept_low, kept_high: The 95% interval of the share of known images that it keeps.
    """

    threshold: float
    source: str
    kept_low: float | None = None
    kept_high: float | None = None


def calibrated_cutoff(known_scores: Float[np.ndarray, " known"], keep: float = KEEP) -> Cutoff:
    """The cutoff that keeps a share `keep` of new known images, on average.

    The share of new scores below the h-th lowest of n is distributed as Beta(h, n + 1 − h). So the
    threshold is the score of rank keep·(n + 1). If that rank is above n, the threshold is the
    highest score, which keeps only n/(n + 1).

    Args:
        known_scores: Of known images that were not trained on. Higher is more likely unknown.
        keep: The share of known images to keep.
    """
    from scipy.special import betaincinv  # slow to import, and loading a model does not need it

    count = len(known_scores)
    rank = float(np.clip(keep * (count + 1), 1, count))
    threshold = np.quantile(np.asarray(known_scores, np.float64), keep, method="weibull")
    low, high = betaincinv(rank, count + 1 - rank, [0.025, 0.975])
    return Cutoff(float(threshold), HELD_OUT, float(low), float(high))
