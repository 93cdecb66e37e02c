"""Fits each pool image's probability of being unknown, with no example of an unknown image.

The model is a logistic one: p_unknown = sigmoid(bias + weights · scores), with weights ≥ 0. If it
is right, the pool weighted by 1 − p_unknown is distributed like the known images. The held-out
images are a sample of those, so the fit maximises their likelihood under that weighting. It does
so within each predicted class, which makes it blind to how the pool mixes the known classes.
"""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
from jaxtyping import Float, Int
from scipy.special import expit
from threadpoolctl import threadpool_limits

from jaxossl.methods.sieve.detector import DISTANCE, Arrays, Screen, SieveSigns
from jaxossl.methods.sieve.two_modes import two_modes
from jaxossl.scores.graph import graph_scores

FEW_HELD_OUT = 50  # with fewer held-out images, the pool's own structure has to help
MAX_FITTED, MAX_GRAPH_NODES = 4096, 1500  # pool images, to bound the time of a round
DENSITY_FLOOR = 0.35  # at p_unknown = 1, so that one odd held-out image cannot veto the fit
SHARE_PENALTY = 0.1  # picks the smallest unknown share that explains the data

Columns = Float[np.ndarray, "images scores"]


@dataclass(frozen=True)
class Screening:
    """The log-odds that each image is unknown, and the model that gave them.

    Attributes:
        scores: Gives an image's four scores.
        weights: Of those scores, before standardisation.
    """

    pool_log_odds: Float[np.ndarray, " pool"]
    held_out_log_odds: Float[np.ndarray, " held_out"]
    scores: SieveSigns
    weights: Float[np.ndarray, " 4"]

    @property
    def p_unknown(self) -> Float[np.ndarray, " pool"]:
        return expit(self.pool_log_odds)

    def detector(self, pool: Arrays) -> Screen:
        """The detector for new images, which joins the fitted mix of scores with the distance."""
        mixes = np.stack([self.weights, np.eye(4)[DISTANCE]], axis=1)
        # Standardising over the pool's known images puts the two on one scale.
        values, p_known = self.scores(pool) @ mixes, 1 - self.p_unknown + 1e-6
        mean = np.average(values, axis=0, weights=p_known)
        std = np.sqrt(np.average((values - mean) ** 2, axis=0, weights=p_known)) + 1e-6
        # The cleaner the pool, the less the fitted mix had to learn from, and the less it counts.
        trust = np.clip((self.p_unknown.mean() - 0.04) / 0.1, 1e-6, 0.9)
        offsets = np.log([trust, 1 - trust]) - mean / std
        return Screen(self.scores, (mixes / std).astype(np.float32), offsets.astype(np.float32))


@threadpool_limits.wrap(1)  # on matrices this small, BLAS threads only compete with XLA's
def screen(labeled: Arrays, labels: np.ndarray, held_out: Arrays, pool: Arrays) -> Screening:
    """Each set holds a network's outputs. `pool` is in random order and has no held-out image."""
    scores, sets = SieveSigns.fit(labeled, labels, pool), (pool, held_out, labeled)
    pool_size, held_out_size = len(pool["logits"]), len(held_out["logits"])
    few = held_out_size < FEW_HELD_OUT

    columns = np.concatenate([scores(outputs) for outputs in sets]).astype(float)
    if few and pool_size > 10:  # a fifth score: the distance along the pool's neighbour graph
        features = np.concatenate([outputs["features"] for outputs in sets])
        visible_labels = np.concatenate([np.full(pool_size + held_out_size, -1), labels])
        graph, _ = graph_scores(features, visible_labels, pool["features"][:MAX_GRAPH_NODES])
        columns = np.column_stack([columns, graph])
    # The small terms avoid dividing by 0 where a score is constant over the pool.
    std = columns[:pool_size].std(0) + 1e-3 * columns.std(0) + 1e-6
    x_pool, x_held_out, x_labeled = np.split(
        (columns - columns[:pool_size].mean(0)) / std, [pool_size, pool_size + held_out_size]
    )

    bias, weights = -10.0, np.zeros(len(std))  # without evidence, every image counts as known
    if held_out_size:
        classes = pool["logits"][:MAX_FITTED].argmax(1), held_out["logits"].argmax(1)
        bias, weights = _fit(x_pool[:MAX_FITTED], x_held_out, x_labeled[:MAX_FITTED], *classes)
    weights = weights + 1e-3  # so that a flat fit still ranks the images
    if few:
        bias, weights = _move_to_gap(bias, weights, x_pool, x_held_out)
    return Screening(
        bias + x_pool @ weights, bias + x_held_out @ weights, scores, (weights / std)[:4]
    )


def _fit(
    pool: Columns,
    held_out: Columns,
    labeled: Columns,
    pool_classes: Int[np.ndarray, " pool"],
    held_out_classes: Int[np.ndarray, " held_out"],
) -> tuple[float, np.ndarray]:
    """The bias and the weights, for standardised scores and predicted classes."""
    classes, class_index, held_out_counts = np.unique(
        held_out_classes, return_inverse=True, return_counts=True
    )
    class_count = max(pool_classes.max(), classes.max()) + 1
    pool_counts = np.bincount(pool_classes, minlength=class_count)[classes]
    # A class counts by its held-out images, which are the evidence, and by its part of the pool.
    importance = (held_out_counts / len(held_out) + pool_counts / len(pool)) / 2

    def density(p_unknown: np.ndarray) -> np.ndarray:
        """Of known images relative to the pool, up to a factor."""
        return 1 - (1 - DENSITY_FLOOR) * p_unknown

    def cost(parameters: np.ndarray) -> float:
        bias, weights = parameters[0], parameters[1:]
        p_pool, p_held_out, p_labeled = (
            expit(bias + x @ weights) for x in (pool, held_out, labeled)
        )
        # Each class gets one more image, of mean density, in case the pool has none of it.
        in_pool = density(p_pool)
        totals = np.bincount(pool_classes, in_pool, class_count)[classes] + in_pool.mean()
        log_normaliser = np.log(totals / (pool_counts + 1))
        log_density = np.bincount(class_index, np.log(density(p_held_out))) / held_out_counts
        return float(
            importance @ (log_normaliser - log_density)  # the negative log-likelihood
            + SHARE_PENALTY * max(1, 12 / len(held_out)) * p_pool.mean()
            # The likelihood ignores a factor on the density. Labeled images are known, and fix it.
            + p_labeled.mean()
            + 0.001 * weights @ weights
            # Few held-out images cannot choose among the scores, so their weights are tied.
            + len(parameters) * weights.var() / len(held_out)
        )

    count = pool.shape[1]
    start, bounds = np.r_[-2.0, np.full(count, 1 / count)], [(-20, 20)] + [(0, 20)] * count
    best = scipy.optimize.minimize(cost, start, bounds=bounds).x
    return best[0], best[1:]


def _move_to_gap(
    bias: float, weights: np.ndarray, pool: Columns, held_out: Columns
) -> tuple[float, np.ndarray]:
    """Put the boundary between the pool's two modes, if it has two.

    A gap in the pool is firmer evidence than a dozen held-out images. It is used if most of them
    lie below it, and if it finds more unknown images than the fit did.
    """
    modes = two_modes(pool @ weights)
    if modes is None:
        return bias, weights
    scale, shift = modes
    agrees = (scale * held_out @ weights + shift > 0).sum() <= len(held_out) / 4
    finds_more = expit(scale * pool @ weights + shift).mean() > expit(bias + pool @ weights).mean()
    return (shift, scale * weights) if agrees and finds_more else (bias, weights)
