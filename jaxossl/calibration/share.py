"""How much of a pool is unknown, from where its scores fall among held-out known images' scores.

If a share p of known images scores below a mark, and m pool images do, then the pool holds about
m/p known images. Unknown images below the mark count as known, so the result reads "at least".
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxossl.storage import storable

DRAWS = 2000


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

    # A class without a held-out image borrows the marks of all classes.
    classes = [
        (known[known_classes == c] if c in known_classes else known, pool[pool_classes == c])
        for c in np.unique(pool_classes)
    ]
    # A high mark gives the steadier count; a low one lets in fewer unknown images.
    _, by_high_mark = _unknown_share(classes, 0.7, rng)
    estimate, by_low_mark = _unknown_share(classes, 0.5, rng)
    _, as_one_group = _unknown_share([(known, pool)], 0.5, rng)
    low = np.quantile(by_high_mark, 0.025)
    estimate = max(estimate, low)
    high = max(estimate, np.quantile(by_low_mark, 0.975), np.quantile(as_one_group, 0.975))
    return Share(*np.clip([estimate, low, high], 0, 1).tolist())


def _unknown_share(
    groups: list[tuple[np.ndarray, np.ndarray]], quantile: float, rng: np.random.Generator
) -> tuple[float, Float[np.ndarray, " draws"]]:
    """The share and draws of it, with each group's mark at `quantile` of its known scores."""
    labels = np.array([len(known) for known, _ in groups])
    sizes = np.array([len(pool) for _, pool in groups])
    rank = np.ceil(quantile * labels).astype(int)
    marks = [np.sort(known)[j - 1] for (known, _), j in zip(groups, rank, strict=True)]
    below = np.array([(pool < mark).sum() for (_, pool), mark in zip(groups, marks, strict=True)])
    expected = rank / (labels + 1)
    known_count = (below / expected).sum()

    # The count is off by the groups' mean of (true share below the mark)/(expected share).
    # Dividing by that mean, not group by group, stays unbiased with many groups of few labels.
    shape = (DRAWS, len(groups))
    true = rng.beta(rank, labels + 1 - rank, shape)
    weights = np.minimum(rng.gamma(below + 0.5, size=shape) / true, sizes)
    error = np.average(rng.beta(rank, labels + 1 - rank, shape) / expected, 1, weights)
    counted = (rng.gamma(below + 0.5 / len(groups), size=shape) / expected).sum(1)
    return 1 - known_count / sizes.sum(), 1 - counted / error / sizes.sum()
