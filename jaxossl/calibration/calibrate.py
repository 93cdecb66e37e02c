"""One calibration for every method, from its scores on held-out labels and on the pool.

The labels vouch for the known images' scores, but are few. The pool holds many known images, mixed
with unknown ones. boundary.py joins the two, and the cutoff, the share and `p_correct` follow.
"""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import betaincinv, expit

from jaxossl.calibration import correctness
from jaxossl.calibration.boundary import SHARES, Boundaries, Scores, fit_boundaries
from jaxossl.calibration.cutoff import HELD_OUT, KEEP
from jaxossl.calibration.share import Share
from jaxossl.calibration.tables import Calibration, margins

FEWEST_POOL = 30  # fewer images show no shape
KEEPS = np.unique(np.r_[KEEP, 1 - np.geomspace(1e-4, 0.99, 100)])
# However the pool looks, the held-out labels keep the mean rejection within this factor of its aim.
MOST_REJECTED = 1.4
USUAL_SKILL, USUAL_SKILL_LABELS = 0.85, 4  # a prior on the accuracy, and the labels it counts as
# New images may hold classes that a clean pool lacks, so `p_correct` expects at least this share.
EXPECTED_UNKNOWN, EXPECTED_SEPARATION = 0.25, 1.5
POOL, BOTH, TRAINED = "the pool's scores", "held-out labels and the pool", "the training labels"
MOSTLY_UNKNOWN = (
    "Nearly the whole pool looks unlike the labeled images. If it should not, the two may come "
    "from different cameras or pipelines: label some images from the pool itself."
)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What a final model says of three sets of images, any of which may be empty.

    Attributes:
        held_out: Unknown scores of known images that the detector was not fitted to.
        held_out_classes: Their labels.
        held_out_logits: From a classifier that was not fitted to them. None if there is none.
        independence: How many independent images one of them counts as.
        trained: Scores of labels that were trained on. New known images score higher.
    """

    held_out: Scores
    held_out_classes: Int[np.ndarray, " held_out"]
    held_out_logits: Float[np.ndarray, "held_out classes"] | None
    pool: Scores
    pool_logits: Float[np.ndarray, "pool classes"]
    independence: float = 1.0
    trained: Scores = field(default_factory=lambda: np.zeros(0))

    @property
    def right(self) -> Bool[np.ndarray, " held_out"]:
        if self.held_out_logits is None:
            return np.zeros(0, bool)
        return self.held_out_logits.argmax(axis=1) == self.held_out_classes


@dataclass(frozen=True)
class Calibrated:
    """The curves for the model to store, and what they say of the pool.

    Attributes:
        share: None unless there are both a pool and held-out labels.
        accuracy: On known images like the pool's. None without held-out logits.
        notes: Sentences for the user.
    """

    calibration: Calibration
    share: Share | None
    accuracy: float | None
    notes: tuple[str, ...]


def calibrate(evidence: Evidence) -> Calibrated:
    held_out, pool = _finite(evidence.held_out), _finite(evidence.pool)
    vouching = held_out if len(held_out) else _finite(evidence.trained)
    weights = _class_weights(evidence) * evidence.independence
    boundaries = None
    if len(pool) and np.ptp(pool) > 0:
        right, chance = evidence.right, 1 / max(2, evidence.pool_logits.shape[1])
        accuracy = (right.sum() + USUAL_SKILL * USUAL_SKILL_LABELS) / (
            len(right) + USUAL_SKILL_LABELS
        )
        boundaries = fit_boundaries(held_out, weights, pool, (accuracy - chance) / (1 - chance))
    share = _share(boundaries, len(pool)) if len(pool) and len(held_out) else None

    if boundaries is not None and (len(pool) >= FEWEST_POOL or not len(vouching)):
        source = BOTH if len(held_out) else POOL
        cutoffs = _cutoffs(boundaries, vouching, len(pool))
    else:
        source, boundaries = HELD_OUT if len(held_out) else TRAINED, None
        cutoffs = _cutoffs_of_labels(vouching if len(vouching) else pool, len(held_out))
    scores, in_pool, in_new_images = _chance_known(boundaries, cutoffs)
    right_curve, estimate = _correctness(evidence, np.interp(pool, scores, in_pool))
    calibration = Calibration(source, cutoffs, np.stack([scores, in_new_images]), right_curve)
    notes = (MOSTLY_UNKNOWN,) if share and share.low > 0.8 else ()
    return Calibrated(calibration, share, estimate, notes)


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


def _finite(scores: Scores) -> Scores:
    """A run that diverged must still end with its results."""
    scores = np.asarray(scores, np.float64)
    low, high = np.quantile(np.r_[scores[np.isfinite(scores)], 0], [0, 1])
    return np.nan_to_num(scores, nan=high, posinf=high, neginf=low)


def _class_weights(evidence: Evidence) -> Scores:
    """Weights that mix the held-out labels' classes more as the pool mixes its known images."""
    classes, count = evidence.held_out_classes, evidence.pool_logits.shape[1]
    if not len(classes):
        return np.zeros(0)
    familiar = evidence.pool <= np.quantile(_finite(evidence.held_out), 0.9)
    in_pool = np.bincount(evidence.pool_logits[familiar].argmax(axis=1), minlength=count) + 5
    # Only half way, since a few labels with great weight would make every estimate noisy.
    weights = (in_pool[classes] / np.bincount(classes)[classes]) ** 0.5
    return weights * weights.sum() / (weights**2).sum()


def _share(boundaries: Boundaries | None, pool_size: int) -> Share:
    if boundaries is None:
        return Share(0.0, 0.0, 1.0)
    shares = np.broadcast_to(SHARES, boundaries.places.shape)
    low, estimate, high = boundaries.quantiles(shares, [0.015, 0.5, 0.985])
    # The ends also allow for the grid's step, and for which images the pool happens to hold.
    slack = 0.0125 + 0.25 / pool_size**0.5
    return Share(*np.clip([estimate, low - slack, high + slack], 0, 1).tolist())


def _cutoffs(boundaries: Boundaries, labels: Scores, pool_size: int) -> np.ndarray:
    kept, points = boundaries.kept(), boundaries.pool
    expected = boundaries.mean(kept)
    known_count = pool_size * (1 - boundaries.probability.sum(axis=0) @ SHARES)
    thresholds = np.interp(KEEPS, expected, points)
    if len(labels):
        assured = np.maximum(1 - MOST_REJECTED * (1 - KEEPS), 0)
        thresholds = np.maximum(thresholds, np.quantile(labels, assured, method="weibull"))

    places = np.searchsorted(points, thresholds).clip(max=len(points) - 1)
    ends = np.transpose([boundaries.quantiles(kept[..., at], [0.025, 0.975]) for at in places])
    # The pool is only a sample of the known images. Its error adds to the doubt about the boundary.
    middle = expected[places]
    sampled = _beta_interval(middle, known_count / 3)
    low = middle - np.hypot(np.maximum(middle - ends[0], 0), middle - sampled[0])
    high = middle + np.hypot(np.maximum(ends[1] - middle, 0), sampled[1] - middle)
    return np.stack([KEEPS, thresholds, low.clip(0), high.clip(max=1)])


def _cutoffs_of_labels(scores: Scores, held_out_count: int) -> np.ndarray:
    """The score of rank keep·(n + 1), which keeps that share on average, as in `calibrated_cutoff`.

    Ranks above n are reached by an exponential tail, about as heavy as a Gaussian's there.
    """
    beyond = np.log(np.maximum(1 / (len(scores) + 1) / (1 - KEEPS), 1))
    thresholds = np.quantile(scores, KEEPS, method="weibull") + 0.5 * scores.std() * beyond
    low = _beta_interval(np.minimum(KEEPS, 1 - 1 / (len(scores) + 1)), held_out_count)[0]
    return np.stack([KEEPS, thresholds, low, _beta_interval(KEEPS, held_out_count)[1]])


def _beta_interval(kept: np.ndarray, count: float) -> np.ndarray:
    """The 95% interval of the share below a quantile of `count` scores."""
    size = count + 1
    return betaincinv(kept * size, (1 - kept) * size, np.array([[0.025], [0.975]]))


def _chance_known(boundaries: Boundaries | None, cutoffs: np.ndarray) -> tuple[np.ndarray, ...]:
    """Rising scores, and the chance that an image with each is known: in the pool, and if new."""
    low, middle, high = np.interp([0.16, 0.5, 0.84], cutoffs[0], cutoffs[1])
    spread = max((high - low) / 2, 1e-3 * abs(middle), 1e-6)
    z = np.linspace(-3, 12, 151)
    scores, in_pool, share = middle + spread * z, np.ones_like(z), 0.0
    if boundaries is not None:
        in_pool = boundaries.mean(boundaries.known(scores))
        share = boundaries.probability.sum(axis=0) @ SHARES
    unseen = max(EXPECTED_UNKNOWN - share, 0.01)
    log_ratio = EXPECTED_SEPARATION * z - EXPECTED_SEPARATION**2 / 2
    return scores, in_pool, in_pool * expit(-log_ratio - np.log(unseen / (1 - unseen)))


def _correctness(evidence: Evidence, known: Scores) -> tuple[np.ndarray, float | None]:
    """The chance of a right label by margin, and the accuracy on the pool's known images.

    Held-out labels may be harder than the pool: `suggest` asks for doubtful images, and a fold of
    the cross-fitting has fewer labels than the final fit. Their margins show by how much.
    """
    right, logits = evidence.right, evidence.held_out_logits
    of_labels = _finite(margins(evidence.pool_logits[:0] if logits is None else logits))
    of_pool = _finite(margins(evidence.pool_logits))
    every, weights = np.r_[of_pool, of_labels, 1], np.r_[known, np.ones(len(right)), 1e-9]
    grid = correctness.MARGINS * (usual := np.average(every, weights=weights) + 1e-9)
    chances = correctness.chance_right(of_labels / usual, right)
    curve = np.stack([grid, chances])
    if not len(right):
        return curve, None
    expected = np.average(np.interp(every, grid, chances), weights=weights)
    accuracy = right.mean() + expected - np.interp(of_labels, grid, chances).mean()
    return curve, float(np.clip(accuracy, 0, 1))
