"""The projection after which images are compared."""

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int

from jaxossl.frozen.detector import Space
from jaxossl.scores.graph import neighbour_weights
from jaxossl.vectors import nearest, unit

Features = Float[np.ndarray, "images width"]
MAX_POINTS = 6000  # the last rows, whose neighbours are searched
MIN_WIDTH, NOISE_RIDGE = 64, 0.3


def evening_weights(
    pool: Features, labeled: Features, labels: Int[np.ndarray, " labeled"]
) -> Float[np.ndarray, " pool"]:
    """Weights below 1 for the pool images near a class that far outnumbers the others.

    Such a class would sit at the projection's centre, where its images share no direction.
    """
    closest = labels[nearest(pool, labeled, 1)[1][:, 0]]
    sizes = np.bincount(closest, minlength=labels.max() + 1) + 10
    return np.minimum(1, 3 * np.quantile(sizes, 0.5, method="lower") / sizes)[closest] ** 1.5


def fit_projection(
    features: Features, weights: Float[np.ndarray, " images"], classes: int
) -> Space:
    """The leading principal directions, with those damped in which near neighbours differ.

    Neighbours mostly share a class, so what sets them apart (pose, background) is noise. Labels
    only set the `weights`, so the folds of the cross-fitting can share the projection.
    """
    mean = np.average(features, axis=0, weights=weights)
    centred = unit(features - mean)
    short = min(features.shape[1], max(MIN_WIDTH, 2 * classes))
    directions = np.linalg.eigh((centred.T * weights) @ centred)[1][:, -short:]

    points = unit(centred[-MAX_POINTS:] @ directions)
    noise = points - neighbour_weights(None, points) @ points
    covariance = (noise.T @ noise).astype(np.float64)
    # Damping that is fitted to few images suits them better than new ones, which then look odd.
    ridge = NOISE_RIDGE + 20 * (short / len(features)) ** 2
    covariance = covariance / (covariance.trace() / short + 1e-12) + ridge * np.eye(short)
    whitening = scipy.linalg.inv(scipy.linalg.cholesky(covariance))
    return Space(mean, (directions @ whitening).astype(np.float32))
