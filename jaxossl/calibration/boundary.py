"""Where the known images end among the pool's scores, as a posterior over many boundaries.

Under one boundary, an image of score s is known with probability g(s) = sigmoid(a·(b − s)). The
pool weighted by g then is the known images, and the held-out labels are a sample of those. Their
likelihood and the shape of the pool's scores weigh each boundary (a, b).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import expit, logit, logsumexp, ndtri, softmax

from jaxossl.calibration.evidence import Evidence, Scores

Grid = Float[np.ndarray, "slopes shares"]
POINTS = 400  # quantiles stand in for the pool and for many labels, so the cost is fixed
SLOPES = np.geomspace(0.3, 16, 16)[:, None]  # a, for scores that are standardised over the pool
SHARES = np.r_[0.002, np.linspace(0.0125, 0.9875, 40)]  # the first stands for a clean pool
# Where b and the pool's density are looked up.
PLACES = np.r_[np.linspace(-30, -5, 40), np.linspace(-4.9, 5.9, 220), np.linspace(6, 40, 80)]

SEPARATION_SPREAD = 0.45  # of the log of the separation, about what the accuracy suggests
FAR_OFF = 0.15  # the prior of any larger separation, relative to the likeliest one
MOSTLY_UNKNOWN = 2.0  # how much less likely a share is for being above one half
ODD_LABEL = 1e-3  # the floor under g for a label, so that one odd label cannot veto a boundary


class Prior(NamedTuple):
    """What counts beside the labels. The values were chosen on the collections of docs/results.md.

    Attributes:
        clean: The chance of a clean pool.
        gap, tail: How much a gap attracts the boundary, and a falling tail repels it.
        hidden_error, hidden_freedom: The scale, for one class, and the degrees of freedom of the
            Student's t by which hidden classes misjudge the separation.
    """

    clean: float
    gap: float
    tail: float
    hidden_error: float = 0.3
    hidden_freedom: float = 100.0


# The fewer the labels, the clearer the other evidence must be before it lowers the cutoff.
NO_LABELS = Prior(clean=0.4, gap=9.0, tail=2.0)
FEW_LABELS, FEW = Prior(clean=0.1, gap=3.0, tail=2.0), 12
MANY_LABELS = Prior(clean=0.05, gap=3.0, tail=1.0, hidden_error=0.5, hidden_freedom=4.0)


@dataclass(frozen=True)
class Boundaries:
    """The candidates, on a grid of slopes and unknown shares, and the probability of each.

    Attributes:
        pool: Quantiles of the pool's scores, in order.
    """

    pool: Float[np.ndarray, " points"]
    slopes: Float[np.ndarray, "slopes 1"]
    places: Grid
    probability: Grid

    @property
    def mean_share(self) -> float:
        return float(self.probability.sum(axis=0) @ SHARES)

    def known(self, scores: Scores) -> Float[np.ndarray, "slopes shares images"]:
        """g(s) under each candidate."""
        return expit(self.slopes[..., None] * (self.places[..., None] - scores))

    def mean(self, values: Float[np.ndarray, "slopes shares n"]) -> Float[np.ndarray, " n"]:
        return np.einsum("ab,abn->n", self.probability, values)

    def quantiles(self, values: Grid, levels: list[float]) -> np.ndarray:
        return weighted_quantiles(values.ravel(), self.probability.ravel(), levels)

    def kept(self) -> Float[np.ndarray, "slopes shares points"]:
        """The share of known images that score at most each point of `pool`."""
        known = self.known(self.pool) + 1e-12
        return (known.cumsum(axis=-1) - known / 2) / known.sum(axis=-1, keepdims=True)


def fit_boundaries(evidence: Evidence) -> Boundaries:
    """Weigh the candidates. The pool's scores must not all be equal."""
    held_out, pool, weights = evidence.held_out, evidence.pool, evidence.class_weights
    # Unequal weights are worth fewer labels than equal ones.
    weights = evidence.independence * weights * weights.sum() / (weights @ weights + 1e-12)
    levels = (np.arange(POINTS) + 0.5) / POINTS
    points = np.quantile(pool, levels)
    mean, std = points.mean(), points.std() or pool.std()
    x, labels = (points - mean) / std, (held_out - mean) / std
    if len(labels) > POINTS:
        labels, weights = (
            weighted_quantiles(labels, weights, levels),
            np.full(POINTS, weights.sum() / POINTS),
        )
    known_shares = [expit(slope * (PLACES[:, None] - x[::4])).mean(axis=1) for slope in SLOPES]
    places = np.stack([np.interp(1 - SHARES, shares, PLACES) for shares in known_shares])
    grid = Boundaries(x, SLOPES, places, np.zeros_like(places))
    known = grid.known(x)

    # Among labels and pool together, the odds that an image is a label are proportional to g.
    ratio = weights.sum() / len(pool) / known.mean(axis=-1, keepdims=True)
    odds = ratio * np.maximum(grid.known(labels), ODD_LABEL)
    log_likelihood = np.log(odds / (1 + odds)) @ weights
    log_likelihood -= len(pool) * np.log1p(ratio * known).mean(axis=-1)

    prior = MANY_LABELS if weights.sum() >= FEW else FEW_LABELS if len(held_out) else NO_LABELS
    log_prior = _share_prior(prior.clean) + _slope_prior(x, known, evidence.skill)
    if len(evidence.as_if_unknown):
        hidden_mean = (evidence.as_if_unknown.mean() - mean) / std
        log_prior += _separation_evidence(x, known, hidden_mean, evidence.classes, prior)
    log_prior += _shape_evidence(x, known, places, len(pool), prior)
    return Boundaries(
        points, SLOPES / std, mean + std * places, softmax(log_likelihood + log_prior)
    )


def _share_prior(clean: float) -> Float[np.ndarray, " shares"]:
    mass = np.r_[clean, np.full(len(SHARES) - 1, (1 - clean) / (len(SHARES) - 1))]
    return np.log(mass) - MOSTLY_UNKNOWN * np.maximum(SHARES - 0.5, 0)


def _slope_prior(x: Scores, known: np.ndarray, skill: float) -> Grid:
    """Features that tell the known classes apart also tell unknown images from them.

    The separation is the slope in units of the known scores' spread. For two Gaussians it is the
    distance between their means. Without this prior, the labels cannot tell a small share of
    distant unknown images from a large share of close ones.
    """
    mean = known @ x / known.sum(axis=-1)
    spread = np.sqrt(np.maximum(known @ x**2 / known.sum(axis=-1) - mean**2, 1e-6))
    expected = 0.75 + 1.3 * ndtri(np.clip(skill, 0.42, 0.995))
    errors = np.log(SLOPES * spread / expected) / SEPARATION_SPREAD
    # Unknown images may be of quite another kind, and so lie much farther off.
    log_prior = np.log(np.exp(-0.5 * errors**2) + FAR_OFF * (errors > 0) + 1e-300)
    return log_prior - logsumexp(log_prior, axis=0)


def _separation_evidence(
    x: Scores, known: np.ndarray, hidden_mean: float, classes: int, prior: Prior
) -> Grid:
    """Unknown images lie about as far above the known ones as a known class does when it is hidden.

    The more classes there are, the better those stand for the unknown ones.
    """
    known_mean, unknown_mean = (part @ x / part.sum(axis=-1) for part in (known, 1 - known))
    ratio = np.maximum(hidden_mean - known_mean, 0.05) / (unknown_mean - known_mean)
    errors = np.log(ratio) / (0.1 + prior.hidden_error / classes**0.5)
    errors[:, 0] = 1  # a clean pool has no unknown images to compare, so it gets a usual error
    return -(prior.hidden_freedom + 1) / 2 * np.log1p(errors**2 / prior.hidden_freedom)


def _shape_evidence(
    x: Scores, known: np.ndarray, places: Grid, pool_size: int, prior: Prior
) -> Grid:
    """Unknown classes make a mode or a shoulder of their own. Known images make a falling tail."""
    bandwidth = 0.2 * max(1, 500 / pool_size) ** 0.2
    density = np.exp(-0.5 * ((PLACES[:, None] - x) / bandwidth) ** 2).mean(axis=1) + 0.01
    peaks = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    # A gap counts as far as g falls within it. These are the places where g passes even steps.
    passes = places[..., None] + logit(np.linspace(0.1, 0.9, 5)) / SLOPES[..., None]
    depth_of_gap = np.interp(passes, PLACES, 1 - density / peaks).mean(axis=-1)

    unknown_mean = (1 - known) @ x / (1 - known).sum(axis=-1)
    rise = np.log(np.interp(unknown_mean, PLACES, density) / np.interp(places, PLACES, density))
    rise[:, 0] = 0  # a clean pool has no unknown images to make a mode
    return -prior.gap * np.log1p(-0.98 * depth_of_gap) + prior.tail * np.clip(rise, -1, 0)


def weighted_quantiles(values: Scores, weights: Scores, levels: ArrayLike) -> np.ndarray:
    order = np.argsort(values, kind="stable")
    weights = weights[order] + 1e-15
    middles = (weights.cumsum() - weights / 2) / weights.sum()
    return np.interp(np.asarray(levels), middles, values[order])
