"""What the cross-fitted predictions settle: the classifier, its confidence and the cutoff."""

import numpy as np
import scipy.special

from jaxossl.calibration.cutoff import Cutoff, calibrated_cutoff
from jaxossl.calibration.pool_cutoff import SOURCE
from jaxossl.frozen.folds import MIN_POOL


def clearly_worse(right: np.ndarray, right_before: np.ndarray) -> bool:
    """Whether the first classifier is worse, by a sign test on the images where the two differ."""
    lost, won = (right_before & ~right).sum(), (right & ~right_before).sum()
    return bool(lost - won > 1.5 * (lost + won) ** 0.5)


def confidence_scale(logits: np.ndarray, labels: np.ndarray) -> float:
    """The factor on the logits under which the held-out labels are likeliest.

    A prior around 0.6, which suits photos, keeps a few easy labels from driving it up.
    """
    scales = np.geomspace(0.02, 2, 41)
    losses = [
        2 * np.log(scale / 0.6) ** 2
        - scipy.special.log_softmax(scale * logits, axis=1)[np.arange(len(labels)), labels].sum()
        for scale in scales
    ]
    return float(scales[np.argmin(losses)])


def choose_cutoff(held_out: np.ndarray, pool: np.ndarray, keep: float) -> Cutoff:
    """The cutoff from the held-out scores if there are enough (19 for 95%), else from the pool."""
    if len(held_out):
        cutoff = calibrated_cutoff(held_out, keep)
        if len(held_out) >= round(keep / (1 - keep)):
            return cutoff
    if len(pool) < MIN_POOL:
        # Without labels or pool to standardise by, the score is a mean of cosines: at most 1.
        return cutoff if len(held_out) else Cutoff(1.0, "nothing, so no image is called unknown")
    # The pool's lower half is known unless most of the pool is not. Reflecting that half about
    # the median estimates where the known scores end. The cutoff also keeps every held-out image.
    low, median = np.quantile(pool, [0.05, 0.5])
    return Cutoff(float(np.max([2 * median - low, *held_out])), SOURCE)
