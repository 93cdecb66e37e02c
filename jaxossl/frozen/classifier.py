"""The classes: logistic regression on the labels, corrected by class means from the pool."""

import warnings

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special
from jaxtyping import Float, Int

from jaxossl.frozen.geometry import Features

LABEL_WEIGHT = 3.0  # a labeled image counts as this many pool images that are surely known
ROUNDS = 4
SMOOTHING = 0.7  # the part of a pool image's soft label that comes from its neighbours
RIDGE = 0.3  # added to the covariance, as a share of its mean eigenvalue
Affine = tuple[Float[np.ndarray, "width classes"], Float[np.ndarray, " classes"]]


def regress(
    labeled: Features, labels: Int[np.ndarray, " images"], c: float | Float[np.ndarray, " images"]
) -> Affine:
    """Multinomial logistic regression, on features rescaled so that one `c` suits any model.

    With a `c` for each image, the images are weighted by it.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    mean = labeled.mean(0)
    scale = (0.6 / (labeled.var(0).sum() + 1e-12)) ** 0.5  # DINOv2's variance on photos is 0.6
    # With two classes scikit-learn fits the difference of the logits, at twice the penalty.
    two = labels.max() == 1
    # Weighing every image by c is the same as its `C`, which is named otherwise from version 1.10.
    weights = np.full(len(labels), 2 * c if two else c)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the last steps change no prediction
        warnings.filterwarnings("ignore", "The number of unique")  # few labels are the point
        fit = LogisticRegression().fit((labeled - mean) * scale, labels, weights)
    kernel, bias = fit.coef_.T * scale, fit.intercept_
    if two:
        kernel, bias = kernel * [-0.5, 0.5], bias * [-0.5, 0.5]
    return kernel.astype(np.float32), (bias - mean @ kernel).astype(np.float32)


def self_train(
    labeled: Features,
    labels: Int[np.ndarray, " images"],
    shares: Float[np.ndarray, " images"],
    pool: Features,
    known: Float[np.ndarray, " pool"],
    neighbours: scipy.sparse.sparray,
    regression: Affine,
) -> tuple[Affine, Float[np.ndarray, "classes width"]]:
    """The regression plus a quarter of a linear discriminant, and the discriminant's class means.

    Class means and one covariance are fitted to the labeled and the pool images, in rounds. A pool
    image is weighted by how `known` it looks. Its soft label is the last prediction for it and for
    its `neighbours`. A labeled image counts by its share of a group of copies.
    """
    kernel, bias = regression
    centre = labeled.mean(0)
    x = np.concatenate([labeled, pool]) - centre
    given = LABEL_WEIGHT * shares[:, None] * np.eye(len(bias), dtype=np.float32)[labels]
    weighted = x * np.concatenate([given.sum(1), known])[:, None] ** 0.5
    scatter = (weighted.T @ weighted).astype(np.float64)

    soft_labels = scipy.special.softmax(3 * (pool @ kernel + bias), axis=1)
    for _ in range(ROUNDS):
        nearby = neighbours @ (known[:, None] * soft_labels) / (neighbours @ known + 1e-9)[:, None]
        soft_labels = ((1 - SMOOTHING) * soft_labels + SMOOTHING * nearby).astype(np.float32)
        weights = np.concatenate([given, known[:, None] * soft_labels])
        sizes = weights.sum(0)
        means = weights.T @ x / sizes[:, None]
        covariance = (scatter - (means.T * sizes) @ means) / sizes.sum()
        # The second term matters with one image a class, which leaves no spread within classes.
        ridge = RIDGE * covariance.trace() + 0.1 * scatter.trace() / sizes.sum() + 1e-12
        covariance[np.diag_indices_from(covariance)] += ridge / len(covariance)
        slopes = scipy.linalg.cho_solve(scipy.linalg.cho_factor(covariance), means.T)
        offsets = -((centre + means / 2) * slopes.T).sum(1)
        kernel = (regression[0] + slopes / 4).astype(np.float32)
        bias = (regression[1] + offsets / 4).astype(np.float32)
        soft_labels = scipy.special.softmax(2 * (pool @ kernel + bias), axis=1)
    return (kernel, bias), means + centre
