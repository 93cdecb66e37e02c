"""One calibration for every method, from its scores on held-out labels and on the pool.

The labels vouch for the known images' scores, but are few. The pool holds many known images, mixed
with unknown ones. boundary.py joins the two, and the cutoff, the share and `p_correct` follow.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit

from jaxossl.calibration import operating_points
from jaxossl.calibration.boundary import SHARES, Boundaries, fit_boundaries
from jaxossl.calibration.correctness import fit_correctness
from jaxossl.calibration.cutoff import HELD_OUT
from jaxossl.calibration.evidence import FEWEST_POOL, Evidence
from jaxossl.calibration.share import Share
from jaxossl.calibration.tables import Calibration

# An unknown class may hide among known ones, or be missing from the pool. So `p_correct` expects at
# least this unknown share, and takes the missing part to lie so many deviations above the known.
EXPECTED_UNKNOWN, EXPECTED_SEPARATION = 0.4, 1.5
POOL, BOTH, TRAINED = "the pool's scores", "held-out labels and the pool", "the training labels"
MOSTLY_UNKNOWN_NOTE = (
    "Nearly the whole pool looks unlike the labeled images. If it should not, the two may come "
    "from different cameras or pipelines: label some images from the pool itself."
)


@dataclass(frozen=True)
class Calibrated:
    """The curves for the model to store, and what they say of the pool.

    Attributes:
        share: None unless there are both a pool and held-out labels.
        accuracy: On known images like the pool's. None without held-out logits.
        count: The held-out labels that it all rests on.
        notes: Sentences for the user.
    """

    calibration: Calibration
    share: Share | None
    accuracy: float | None
    count: int
    notes: tuple[str, ...]


def calibrate(evidence: Evidence) -> Calibrated:
    evidence = evidence.usable()
    held_out, pool = evidence.held_out, evidence.pool
    vouching = held_out if len(held_out) else evidence.trained
    boundaries = fit_boundaries(evidence) if len(pool) and np.ptp(pool) > 0 else None
    share = _share(boundaries, len(pool)) if len(pool) and len(held_out) else None

    if boundaries is not None and (len(pool) >= FEWEST_POOL or not len(vouching)):
        source = BOTH if len(held_out) else POOL
        cutoffs = operating_points.from_pool(boundaries, vouching, len(pool))
    else:
        source, boundaries = HELD_OUT if len(held_out) else TRAINED, None
        cutoffs = operating_points.from_labels(vouching if len(vouching) else pool, len(held_out))

    scores, in_pool, in_new_images = _chance_known(boundaries, cutoffs)
    if source == TRAINED:  # nothing shows how new images score, so the score tells nothing
        in_new_images = np.full_like(scores, 1 - EXPECTED_UNKNOWN)
    right, accuracy = fit_correctness(evidence, np.interp(pool, scores, in_pool))
    calibration = Calibration(source, cutoffs, np.stack([scores, in_new_images]), right)
    notes = (MOSTLY_UNKNOWN_NOTE,) if share and share.low > 0.8 else ()
    return Calibrated(calibration, share, accuracy, len(held_out), notes)


def estimate_share(
    known_scores: Float[np.ndarray, " known"],
    known_classes: Int[np.ndarray, " known"],
    pool_scores: Float[np.ndarray, " pool"],
    pool_classes: Int[np.ndarray, " pool"],
) -> Share:
    """The unknown share of a pool, which need not mix the known classes as the labels do.

    Args:
        known_scores: Of known images that the score was not fitted to. Higher is more unknown.
        known_classes: Their labels.
        pool_scores: Of the pool, by the same score.
        pool_classes: The pool's predicted classes.
    """
    if not len(pool_scores) or not len(known_scores):
        return Share(0.0, 0.0, 1.0)
    classes, numbers = np.unique(np.r_[known_classes, pool_classes], return_inverse=True)
    evidence = Evidence(
        held_out=np.asarray(known_scores),
        held_out_classes=numbers[: len(known_scores)],
        held_out_logits=None,
        pool=np.asarray(pool_scores),
        pool_logits=np.eye(len(classes), dtype=np.int8)[numbers[len(known_scores) :]],
    )
    return calibrate(evidence).share or Share(0.0, 0.0, 1.0)


def _share(boundaries: Boundaries | None, pool_size: int) -> Share:
    if boundaries is None:
        return Share(0.0, 0.0, 1.0)
    shares = np.broadcast_to(SHARES, boundaries.places.shape)
    # Wider than 95%, as no boundary fits real scores exactly.
    low, estimate, high = boundaries.quantiles(shares, [0.01, 0.5, 0.99])
    # The ends also allow for the grid's step, and for which images the pool happens to hold.
    slack = 0.0125 + 0.25 / pool_size**0.5
    return Share(*np.clip([estimate, low - slack, high + slack], 0, 1).tolist())


def _chance_known(boundaries: Boundaries | None, cutoffs: np.ndarray) -> tuple[np.ndarray, ...]:
    """Rising scores, and the chance that an image with each is known: in the pool, and if new."""
    low, middle, high = np.interp([0.16, 0.5, 0.84], cutoffs[0], cutoffs[1])
    spread = max((high - low) / 2, 1e-3 * abs(middle), 1e-6)
    z = np.linspace(-3, 12, 151)
    scores, in_pool, share = middle + spread * z, np.ones_like(z), 0.0
    if boundaries is not None:
        in_pool = boundaries.mean(boundaries.known(scores))
        share = boundaries.mean_share
    unseen = max(EXPECTED_UNKNOWN - share, 0.01)
    log_ratio = EXPECTED_SEPARATION * z - EXPECTED_SEPARATION**2 / 2
    return scores, in_pool, in_pool * expit(-log_ratio - np.log(unseen / (1 - unseen)))
