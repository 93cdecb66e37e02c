"""The threshold for each share of known images to keep, with the interval of what it does keep."""

import numpy as np
from jaxtyping import Float
from scipy.special import betaincinv

from jaxossl.calibration.boundary import Boundaries
from jaxossl.calibration.cutoff import KEEP
from jaxossl.calibration.evidence import Scores

Curve = Float[np.ndarray, "4 keeps"]  # as `Calibration.cutoffs`
KEEPS = np.unique(np.r_[KEEP, 1 - np.geomspace(5e-4, 0.9, 60)])
# However the pool looks, the held-out labels keep the mean rejection within this factor of its aim.
MOST_REJECTED = 1.3


def from_pool(boundaries: Boundaries, labels: Scores, pool_size: int) -> Curve:
    """The thresholds that keep each share on average over the boundaries, or what `labels` ask."""
    kept, points = boundaries.kept(), boundaries.pool
    expected = boundaries.mean(kept)
    known_count = pool_size * (1 - boundaries.mean_share)
    thresholds = np.interp(KEEPS, expected, points)
    if len(labels):
        assured = np.maximum(1 - MOST_REJECTED * (1 - KEEPS), 0)
        thresholds = np.maximum(thresholds, np.quantile(labels, assured, method="weibull"))
        # Under ten labels, even the highest would reject over twice the aim.
        extended = np.interp(2 * KEEPS - 1, KEEPS, from_labels(labels, len(labels))[1])
        thresholds = np.maximum(
            thresholds, np.where(KEEPS <= KEEP, extended, extended[KEEPS == KEEP])
        )

    places = np.searchsorted(points, thresholds).clip(max=len(points) - 1)
    # A little wider than 95%, as no boundary fits real scores exactly.
    ends = np.transpose([boundaries.quantiles(kept[..., at], [0.015, 0.985]) for at in places])
    # The pool is only a sample of the known images. Its error adds to the doubt about the boundary.
    # However large it is, only labels can show that its known images score like new ones.
    middle = expected[places]
    sampled = _beta_interval(middle, min(known_count, max(300, len(labels))) / 3)
    low = middle - np.hypot(np.maximum(middle - ends[0], 0), middle - sampled[0])
    high = middle + np.hypot(np.maximum(ends[1] - middle, 0), sampled[1] - middle)
    return np.stack([KEEPS, thresholds, low.clip(0), high.clip(max=1)])


def from_labels(scores: Scores, held_out_count: int) -> Curve:
    """The score of rank keep·(n + 1), which keeps that share on average, as in `calibrated_cutoff`.

    Ranks above n are reached by an exponential tail, about as heavy as a Gaussian's there.
    """
    beyond = np.log(np.maximum(1 / (len(scores) + 1) / (1 - KEEPS), 1))
    # Only the upper half counts, as confident images may trail far below. Few scores understate it.
    spread = np.sqrt(2 * np.mean(np.maximum(scores - np.median(scores), 0) ** 2))
    tail = (0.5 + 3 / len(scores)) * spread
    thresholds = np.quantile(scores, KEEPS, method="weibull") + tail * beyond
    low = _beta_interval(np.minimum(KEEPS, 1 - 1 / (len(scores) + 1)), held_out_count)[0]
    return np.stack([KEEPS, thresholds, low, _beta_interval(KEEPS, held_out_count)[1]])


def _beta_interval(kept: np.ndarray, count: float) -> np.ndarray:
    """The 95% interval of the share below a quantile of `count` scores."""
    size = count + 1
    return betaincinv(kept * size, (1 - kept) * size, np.array([[0.025], [0.975]]))
