"""How much of a pool is unknown, from where its scores fall among held-out known images' scores.

If a share p of known images scores below a threshold, and m pool images do, then the pool holds
about m/p known images. Unknown images below the threshold count as known, so the result is a lower
bound.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxossl.storage import storable

DRAWS = 2000  # Monte Carlo samples for the interval


@storable
@dataclass(frozen=True)
class Share:
    """The unknown share of a pool, with its 95% interval."""

    estimate: float
    low: float
    high: float


def estimate_share(
    known_scores: Float[np.ndarray, " known"],
    known_classes: Int[np.ndarray, " known"],
    pool_scores: Float[np.ndarray, " pool"],
    pool_classes: Int[np.ndarray, " pool"],
) -> Share:
    """Estimate the unknown share class by class, since the pool need not mix them as the labels do.

    Args:
        known_scores: Of known images that the score was not fitted to. Higher is more unknown.
        known_classes: Their labels.
        pool_scores: Of the pool, by the same score.
        pool_classes: The pool's predicted classes.
    """
    if not len(pool_scores) or not len(known_scores):
        return Share(0.0, 0.0, 1.0)
    rng = np.random.default_rng(0)
    # Ties are broken at random, which keeps known images exchangeable across the two sets.
    scores = np.concatenate([known_scores, pool_scores])
    ranks = np.lexsort((rng.random(len(scores)), scores)).argsort()
    known, pool = np.split(ranks, [len(known_scores)])
    known_classes, pool_classes = np.asarray(known_classes), np.asarray(pool_classes)

    # A class without a held-out image borrows the thresholds of all classes.
    classes = [
        (known[known_classes == c] if c in known_classes else known, pool[pool_classes == c])
        for c in np.unique(pool_classes)
    ]
    # A high threshold gives a less noisy count, and a low one lets in fewer unknown images.
    _, at_high_threshold = _unknown_share(classes, 0.7, rng)
    estimate, at_low_threshold = _unknown_share(classes, 0.5, rng)
    _, as_one_group = _unknown_share([(known, pool)], 0.5, rng)
    low = np.quantile(at_high_threshold, 0.025)
    estimate = max(estimate, low)
    high = max(estimate, np.quantile(at_low_threshold, 0.975), np.quantile(as_one_group, 0.975))
    return Share(*np.clip([estimate, low, high], 0, 1).tolist())


def _unknown_share(
    groups: list[tuple[np.ndarray, np.ndarray]], quantile: float, rng: np.random.Generator
) -> tuple[float, Float[np.ndarray, " draws"]]:
    """The estimated share, and samples of it for an interval.

    A group holds one class's known scores and its pool scores. Its threshold is at `quantile` of
    the known ones.
    """
    known_sizes = np.array([len(known) for known, _ in groups])
    pool_sizes = np.array([len(pool) for _, pool in groups])
    rank = np.ceil(quantile * known_sizes).astype(int)
    thresholds = [np.sort(known)[j - 1] for (known, _), j in zip(groups, rank, strict=True)]
    below = np.array([(pool < t).sum() for (_, pool), t in zip(groups, thresholds, strict=True)])
    expected = rank / (known_sizes + 1)
    known_count = (below / expected).sum()

    # The count is off by a factor: the groups' mean of (true share below the threshold)/`expected`.
    # Dividing by that mean is unbiased even for many small groups. Dividing group by group is not.
    shape = (DRAWS, len(groups))
    true = rng.beta(rank, known_sizes + 1 - rank, shape)
    weights = np.minimum(rng.gamma(below + 0.5, size=shape) / true, pool_sizes)
    error = np.average(rng.beta(rank, known_sizes + 1 - rank, shape) / expected, 1, weights)
    counted = (rng.gamma(below + 0.5 / len(groups), size=shape) / expected).sum(1)
    return 1 - known_count / pool_sizes.sum(), 1 - counted / error / pool_sizes.sum()
