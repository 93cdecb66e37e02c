"""How the signs become one score.

Two sums compete. *Contrast* finds unknown classes that the pool holds, and says nothing where the
pool is clean. *Distance* is weaker on those, but also finds what the pool never held.
"""

import numpy as np
from jaxtyping import Float

# Which of the detector's SIGNS enter each sum.
CONTRAST, DISTANCE, WITHOUT_POOL = (1, 1, 1, 0), (0, 0, 1, 1), (0, 0, 0, 1)
SignValues = Float[np.ndarray, "images 4"]


def mix_signs(
    held_out: SignValues, anchors: SignValues, uses_pool: bool
) -> tuple[Float[np.ndarray, "4 sums"], Float[np.ndarray, " sums"], Float[np.ndarray, " 4"]]:
    """The weights and offsets of log(λ·exp contrast + (1 − λ)·exp distance), and the contrast's.

    λ grows with the evidence that the pool holds unknown images.
    """
    reference = held_out if len(held_out) or not uses_pool else anchors
    if not uses_pool:
        weights, offset = _standard_sum(reference, WITHOUT_POOL)
        return weights[:, None], np.array([offset], np.float32), weights

    weights, offsets = zip(
        *(_standard_sum(reference, s) for s in (CONTRAST, DISTANCE)), strict=True
    )
    mark = np.quantile(reference @ weights[0], 0.85, method="weibull")
    excess = 1 - (anchors @ weights[0] <= mark).mean() / 0.85
    share = np.interp(excess, [0.05, 0.3], [0.03, 0.75]) if len(held_out) else 0.5
    shifted = np.array(offsets) + np.log([share, 1 - share])
    return np.stack(weights, axis=1), shifted.astype(np.float32), weights[0]


def _standard_sum(reference: SignValues, chosen: tuple[int, ...]) -> tuple[np.ndarray, float]:
    """Weights and offset of z(Σ z(sign)), where z standardises by the reference images."""
    weights = np.array(chosen, np.float32)
    if not len(reference):
        return weights, 0.0
    # The floors keep a sign that hardly varies from magnifying rounding errors.
    weights /= np.maximum(reference.std(0), 0.01)
    weights /= max((reference @ weights).std(), 1)
    return weights, float(-(reference @ weights).mean())
