"""How the detector's raw scores become one unknown score.

Two sums compete. *Contrast* finds unknown classes that the pool holds, and says little where the
pool is clean. *Distance* is weaker on those, but also finds what the pool never held.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import logsumexp

RawScores = Float[np.ndarray, "images scores"]
NEAREST = 4  # its column
# The weights of the two allowances, chosen on the collections of docs/results.md.
FEW_LABELS, COMMON = 7.0, 1.3


class Mix(NamedTuple):
    """The score is logsumexp(raw @ weights + offsets). The first sum best splits the pool."""

    weights: Float[np.ndarray, "scores sums"]
    offsets: Float[np.ndarray, " sums"]


def mix_scores(held_out: RawScores, pool: RawScores | None, labels_per_class: float) -> Mix:
    """log(λ·exp contrast + (1 − λ)·exp distance), where λ grows with the pool's unknown share.

    Without a pool the score is a distance alone.
    """
    # The nearest labeled image is a noisy guide with few labels, and the best one with many.
    nearest = (labels_per_class / 20) ** 0.5
    if pool is None:
        return _standard_sums(held_out, [(0, 0, 0, 1, nearest)], held_out)

    reference = held_out if len(held_out) else pool
    # In the order of Signs: crowding, vote, prototype, class mean, nearest.
    weights, offsets = _standard_sums(reference, [(1, 1, 1, 0, 0), (0, 0, 1, 0.7, nearest)], pool)
    threshold = np.quantile(reference @ weights[:, 0], 0.85, method="weibull")
    unknown_share = 1 - (pool @ weights[:, 0] <= threshold).mean() / 0.85
    contrast = np.interp(unknown_share, [0.05, 0.3], [0.03, 0.75]) if len(held_out) else 0.5
    return Mix(weights, offsets + np.log([contrast, 1 - contrast], dtype=np.float32))


def allowances(
    counts: Int[np.ndarray, " classes"],
    mix: Mix,
    held_out: RawScores,
    held_out_classes: Int[np.ndarray, " held_out"],
    pool: RawScores,
    pool_classes: Int[np.ndarray, " pool"],
) -> Float[np.ndarray, " classes"]:
    """How much higher the images of each class score for a reason that is not being unknown.

    Fewer labels cover less of a class, and so do the same labels where the pool holds more of it.
    """
    few_labels = np.maximum(counts**-0.5 - np.median(counts) ** -0.5, 0)
    if not len(held_out):
        return (FEW_LABELS * few_labels).astype(np.float32)

    # The distance to the nearest label does not depend on how common the class is.
    distances = held_out[:, NEAREST]
    limits = np.quantile(distances, 0.75) + FEW_LABELS * few_labels * distances.std()
    near = pool[:, NEAREST] <= limits[pool_classes]
    sizes = np.bincount(pool_classes[near], minlength=len(counts)) + 10
    common = np.maximum(np.log(sizes / np.median(sizes) / 2), 0)
    expected = FEW_LABELS * few_labels + COMMON * common

    # How much few labels matter depends on the features, so such a class's own labels may add more.
    scores = logsumexp(held_out @ mix.weights + mix.offsets, axis=1) - expected[held_out_classes]
    excess = np.bincount(held_out_classes, scores - np.median(scores), len(counts))
    trust = 2 * few_labels / (1 + 2 * few_labels * np.bincount(held_out_classes, None, len(counts)))
    return (expected + np.maximum(trust * excess, 0)).astype(np.float32)


def _standard_sums(reference: RawScores, sums: list[tuple[float, ...]], pool: RawScores) -> Mix:
    """z(Σ weight·z(score)), where z standardises by the reference. If it is empty, the mean."""
    weights = np.array(sums, np.float32).T
    if not len(reference):
        return Mix(weights / weights.sum(0), np.zeros(len(sums), np.float32))
    # A few labels may agree by chance, so the pool's spread counts too, as a handful of labels.
    trust = len(reference) / (len(reference) + 5)

    def spread(weights: np.ndarray) -> np.ndarray:
        of_labels, of_pool = ((scores @ weights).var(0) for scores in (reference, pool))
        return np.sqrt(trust * of_labels + (1 - trust) * np.maximum(of_labels, of_pool / 2))

    # The floors keep a score that hardly varies from magnifying rounding errors.
    weights /= np.maximum(spread(np.eye(len(weights))), 0.01)[:, None]
    weights /= np.maximum(spread(weights), 1)
    return Mix(weights, -(reference @ weights).mean(0))
