"""Sieve's four unknown scores, and the detectors that mix them.

They are pure functions of a network's outputs, and run on NumPy and JAX arrays alike. Stored models
hold the names of these classes and of their fields, in which a score is called a sign.
"""

from collections.abc import Mapping
from typing import Any

import flax.struct
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxossl.models.network import Model, Outputs
from jaxossl.scores.confidence import max_softmax_score
from jaxossl.scores.detectors import Detector, Scores
from jaxossl.storage import storable
from jaxossl.vectors import unit

Arrays = Mapping[str, Any]  # a network's "features", "logits" and "unknown"
DISTANCE = 0  # the column of the one score that needs no unknown images in the pool
RIDGE = 0.01  # added to a covariance, as a share of its mean eigenvalue


@storable
@flax.struct.dataclass
class SieveSigns:
    """The four scores. For each, higher means more likely unknown.

    Attributes:
        means: Of each labeled class's features, taken at unit length.
        whitening: Makes the Mahalanobis distance within the classes a Euclidean one.
        direction: In which the pool's features differ from the labeled images'.
    """

    means: Float[np.ndarray, "classes width"]
    whitening: Float[np.ndarray, "width width"]
    direction: Float[np.ndarray, " width"]

    @classmethod
    def fit(cls, labeled: Arrays, labels: np.ndarray, pool: Arrays) -> "SieveSigns":
        known, unlabeled = (unit(x["features"]).astype(float) for x in (labeled, pool))
        means = np.stack([known[labels == k].mean(0) for k in range(pool["logits"].shape[1])])
        # The fewer labels there are for each feature, the noisier their covariance is.
        within = _covariance(known - means[labels], RIDGE + 0.2 * known.shape[1] / len(known))
        # Measured from each image's own class, so that another mix of known classes is no shift.
        shift = (unlabeled - means[pool["logits"].argmax(1)]).mean(0)
        direction = np.linalg.solve(_covariance(unlabeled - unlabeled.mean(0), RIDGE), shift)
        whitening = np.linalg.cholesky(np.linalg.inv(within))
        return cls(*(x.astype(np.float32) for x in (means, whitening, direction)))

    def __call__(self, outputs: Arrays) -> Float[Any, "images 4"]:
        """Log Mahalanobis distance, offset along `direction`, energy and the unknown logit."""
        features, logits = unit(outputs["features"]), outputs["logits"]
        xp = features.__array_namespace__()  # NumPy or jax.numpy
        white, centres = features @ self.whitening, self.means @ self.whitening
        squared = (white**2).sum(1)[:, None] - 2 * white @ centres.T + (centres**2).sum(1)
        distance = xp.log(xp.maximum(squared.min(1), 1e-6))
        offset = (features - xp.asarray(self.means)[logits.argmax(1)]) @ self.direction
        top = logits.max(1)
        energy = -top - xp.log(xp.exp(logits - top[:, None]).sum(1))
        return xp.stack([distance, offset, energy, outputs["unknown"][:, 0]], axis=1)


@storable
@flax.struct.dataclass
class Screen:
    """Sieve's detector: a soft maximum of two weighted sums of the four scores.

    The first sum is fitted, and finds the unknown classes that the pool held. The second is the
    distance alone, which also finds classes that the pool never held.
    """

    signs: SieveSigns
    mixes: Float[np.ndarray, "4 2"]
    offsets: Float[np.ndarray, " 2"]

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        return self.score(outputs)

    def score(self, outputs: Arrays) -> Any:
        mixed = self.signs(outputs) @ self.mixes + self.offsets
        return mixed.__array_namespace__().logaddexp(mixed[:, 0], mixed[:, 1])


@storable
@flax.struct.dataclass
class ScreenThenDoubt:
    """The detector of a run that ships a classifier trained on the labels alone.

    Sieve's own model, `screened_by`, decides the sign of the score: positive if its `screen` flags
    the image. Among images of one sign, the classifier's max-softmax score sets the order.
    """

    screened_by: Model
    screen: Detector
    threshold: float
    mirror: bool = flax.struct.field(pytree_node=False)

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        screened = self.screened_by.averaged(images, self.mirror)
        flagged = self.screen(self.screened_by, images, screened) > self.threshold
        log_odds = max_softmax_score(outputs["logits"])
        # The fraction lies between −1 and 1, so it never changes the sign.
        return jnp.where(flagged, 1, -1) + log_odds / (10 + jnp.abs(log_odds))


def _covariance(centred: np.ndarray, ridge: float) -> np.ndarray:
    covariance = centred.T @ centred / len(centred)
    return covariance + (ridge * covariance.diagonal().mean() + 1e-8) * np.eye(len(covariance))
