"""The cutoff between known and unknown images, from the scores of held-out known images."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxossl.storage import storable

KEEP, HELD_OUT = 0.95, "held-out labels"  # the share of known images to keep, and the best source
FEWEST_HELD_OUT = 19  # the largest of fewer scores keeps under 95% of known images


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

    A new score falls below the h-th least of n with a chance that is Beta(h, n + 1 − h), so the
    threshold has rank keep·(n + 1). Where that is past n, it keeps only n/(n + 1).
    """
    from scipy.special import betaincinv

    count = len(known_scores)
    rank = float(np.clip(keep * (count + 1), 1, count))
    threshold = np.quantile(np.asarray(known_scores, np.float64), keep, method="weibull")
    low, high = betaincinv(rank, count + 1 - rank, [0.025, 0.975])
    return Cutoff(float(threshold), HELD_OUT, float(low), float(high))
