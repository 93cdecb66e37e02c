"""Screens a pool: the chance u that each image is unknown, fitted to held-out known images.

Let z = θ₀ + θ·signs with θ ≥ 0, and u = sigmoid z. Within a predicted class, known images have
density (1 − u)/mean(1 − u) relative to the pool, so θ maximises that density at the held-out
images. Working class by class makes the fit blind to how the pool mixes the known classes.
"""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
from jaxtyping import Float
from scipy.special import expit
from threadpoolctl import threadpool_limits

from jaxossl.calibration.pool_cutoff import two_modes
from jaxossl.methods.sieve.detector import DISTANCE, Arrays, Screen, SieveSigns
from jaxossl.scores.graph import graph_scores

FEW = 50  # held-out images; with fewer, the pool's own structure has to help
FITTED_ROWS, GRAPH_ROWS = 4096, 1500  # of the pool, to bound the time of a round
ODD = 0.35  # the density left where u = 1, so that one odd held-out image cannot veto the fit
SHARE_PENALTY = 0.1  # picks the smallest share that explains the data; more under 12 images


@dataclass(frozen=True)
class Screening:
    """The log-odds z of being unknown, and the weights that the signs had in it."""

    pool: Float[np.ndarray, " pool"]
    held_out: Float[np.ndarray, " held_out"]
    signs: SieveSigns
    weights: Float[np.ndarray, " 4"]

    @property
    def unknown(self) -> Float[np.ndarray, " pool"]:
        return expit(self.pool)

    def detector(self, pool: Arrays) -> Screen:
        """Both mixes are standardised over the known part of `pool`, then weighed by the share."""
        mixes = np.stack([self.weights, np.eye(4)[DISTANCE]], axis=1)
        values, known = self.signs(pool) @ mixes, 1 - self.unknown + 1e-6
        centre = np.average(values, 0, known)
        spread = np.sqrt(np.average((values - centre) ** 2, 0, known)) + 1e-6
        # In a clean pool the first mix has had nothing to learn from.
        first = np.clip((self.unknown.mean() - 0.04) / 0.1, 1e-6, 0.9)
        offsets = np.log([first, 1 - first]) - centre / spread
        return Screen(self.signs, (mixes / spread).astype(np.float32), offsets.astype(np.float32))


@threadpool_limits.wrap(1)  # on matrices this small, BLAS threads only fight XLA's
def screen(labeled: Arrays, labels: np.ndarray, held_out: Arrays, pool: Arrays) -> Screening:
    """Each set holds a network's outputs. `pool` is in random order and has no held-out image."""
    signs, parts = SieveSigns.fit(labeled, labels, pool), (pool, held_out, labeled)
    few = len(held_out["logits"]) < FEW
    columns = np.concatenate([signs(part) for part in parts]).astype(float)
    size, hidden = len(pool["logits"]), len(held_out["logits"])
    if few and size > 10:
        features = np.concatenate([part["features"] for part in parts])
        marks = np.concatenate([np.full(size + hidden, -1), labels])
        graph, _ = graph_scores(features, marks, pool["features"][:GRAPH_ROWS])
        columns = np.column_stack([columns, graph])
    spread = columns[:size].std(0) + 1e-3 * columns.std(0) + 1e-6
    x_pool, x_held, x_labeled = np.split(
        (columns - columns[:size].mean(0)) / spread, [size, size + hidden]
    )

    theta = np.r_[-10.0, np.zeros(len(spread))]
    if hidden:
        classes = pool["logits"][:FITTED_ROWS].argmax(1), held_out["logits"].argmax(1)
        theta = _fit(x_pool[:FITTED_ROWS], x_held, x_labeled[:FITTED_ROWS], *classes)
    bias, slopes = theta[0], theta[1:] + 1e-3  # a flat fit still ranks
    if few and (modes := two_modes(x_pool @ slopes)) is not None:
        # A gap in the pool is firmer evidence than a dozen images, if they lie below it.
        scale, shift = modes
        agrees = (scale * x_held @ slopes + shift > 0).sum() <= hidden / 4
        finds_more = (
            expit(scale * x_pool @ slopes + shift).mean() > expit(bias + x_pool @ slopes).mean()
        )
        if agrees and finds_more:
            bias, slopes = shift, scale * slopes
    return Screening(bias + x_pool @ slopes, bias + x_held @ slopes, signs, (slopes / spread)[:4])


def _fit(
    pool: np.ndarray,
    held_out: np.ndarray,
    labeled: np.ndarray,
    pool_classes: np.ndarray,
    held_out_classes: np.ndarray,
) -> np.ndarray:
    """θ for standardised signs."""
    present, held_out_groups, counts = np.unique(held_out_classes, False, True, True)
    length = max(pool_classes.max(), present.max()) + 1
    sizes = np.bincount(pool_classes, minlength=length)[present]
    # A class counts by its held-out images, which are the evidence, and by its part of the pool.
    importance = (counts / len(held_out) + sizes / len(pool)) / 2

    def objective(theta: np.ndarray) -> float:
        u, u_held, u_labeled = (expit(theta[0] + x @ theta[1:]) for x in (pool, held_out, labeled))
        density = 1 - (1 - ODD) * u
        means = (np.bincount(pool_classes, density, length)[present] + density.mean()) / (sizes + 1)
        at_held_out = np.bincount(held_out_groups, np.log(1 - (1 - ODD) * u_held)) / counts
        return float(
            importance @ (np.log(means) - at_held_out)
            + SHARE_PENALTY * max(1, 12 / len(held_out)) * u.mean()
            + u_labeled.mean()  # the density alone cannot tell u from a constant added to it
            + 0.001 * theta[1:] @ theta[1:]
            + len(theta) * theta[1:].var() / len(held_out)  # few images cannot choose among signs
        )

    count = pool.shape[1]
    start, bounds = np.r_[-2.0, np.full(count, 1 / count)], [(-20, 20)] + [(0, 20)] * count
    return scipy.optimize.minimize(objective, start, bounds=bounds).x
