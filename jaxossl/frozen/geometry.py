"""Which pool images to fit on, and the projection after which images are compared."""

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int

from jaxossl.frozen.detector import Space
from jaxossl.scores.graph import neighbour_weights
from jaxossl.vectors import unit

Features = Float[np.ndarray, "images width"]
COPY_GAP = 0.02  # 1 − cosine
MIN_WIDTH, NOISE_RIDGE = 64, 0.3


def distinct_rows(candidates: Features, labeled: Features) -> Int[np.ndarray, " kept"]:
    """The candidates that copy no labeled image and no earlier candidate.

    Copies would fill each other's neighbourhoods and cut the graph apart. What counts as a copy
    shrinks where distinct labeled images lie close, as in embeddings with tight clusters.
    """
    among = labeled[:1000] @ labeled.T
    np.fill_diagonal(among, -1)
    limit = 1 - np.clip(0.06 * np.median(1 - among.max(1)), 1e-6, COPY_GAP)
    keep = np.linalg.norm(candidates, axis=1) > 0  # a row of zeros has no direction
    for start in range(0, len(candidates), 1024):
        batch = candidates[start : start + 1024]
        earlier = np.tril(batch @ candidates[: start + 1024].T > limit, start - 1)
        keep[start : start + 1024] &= ~earlier.any(1) & ((batch @ labeled.T).max(1) <= limit)
    return np.flatnonzero(keep)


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
    covariance = covariance / (covariance.trace() / short + 1e-12) + NOISE_RIDGE * np.eye(short)
    whitening = scipy.linalg.inv(scipy.linalg.cholesky(covariance))
    return Space(mean, (directions @ whitening).astype(np.float32))
