"""The projection after which images are compared."""

import numpy as np
import scipy.linalg
from jaxtyping import Float

from jaxossl.frozen.detector import Space
from jaxossl.scores.graph import neighbour_weights
from jaxossl.vectors import unit

Features = Float[np.ndarray, "images width"]
MIN_WIDTH, NOISE_RIDGE = 64, 0.3


def fit_projection(features: Features, classes: int) -> Space:
    """The leading principal directions, with those damped in which near neighbours differ.

    Neighbours mostly share a class, so what sets them apart (pose, background) is noise. No label
    is used, so the folds of the cross-fitting can share the projection.
    """
    mean = features.mean(0)
    centred = unit(features - mean)
    short = min(features.shape[1], max(MIN_WIDTH, 2 * classes))
    directions = np.linalg.eigh(centred.T @ centred)[1][:, -short:]

    points = unit(centred @ directions)
    noise = points - neighbour_weights(None, points) @ points
    covariance = (noise.T @ noise).astype(np.float64)
    # Damping that is fitted to few images suits them better than new ones, which then look odd.
    ridge = NOISE_RIDGE + 20 * (short / len(features)) ** 2
    covariance = covariance / (covariance.trace() / short + 1e-12) + ridge * np.eye(short)
    whitening = scipy.linalg.inv(scipy.linalg.cholesky(covariance))
    return Space(mean, (directions @ whitening).astype(np.float32))
