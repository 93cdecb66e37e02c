"""Sieve's four signs that an image is unknown, and the detector that mixes them.

They are pure functions of a network's outputs, and run on NumPy and JAX arrays alike.
"""

from collections.abc import Mapping
from typing import Any

import flax.struct
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxossl.models.network import Model, Outputs
from jaxossl.scores.confidence import doubt
from jaxossl.scores.detectors import Detector, Scores
from jaxossl.storage import storable
from jaxossl.vectors import unit

Arrays = Mapping[str, Any]  # "features", "logits" and "unknown"
DISTANCE = 0  # the column of the one sign that needs no unknown images in the pool
RIDGE = 0.01  # of a covariance's mean eigenvalue


@storable
@flax.struct.dataclass
class SieveSigns:
    """Fitted to the labeled images' class means, and to how the pool departs from them."""

    means: Float[np.ndarray, "classes width"]
    whitening: Float[np.ndarray, "width width"]
    direction: Float[np.ndarray, " width"]

    @classmethod
    def fit(cls, labeled: Arrays, labels: np.ndarray, pool: Arrays) -> "SieveSigns":
        known, others = (unit(x["features"]).astype(float) for x in (labeled, pool))
        means = np.stack([known[labels == k].mean(0) for k in range(pool["logits"].shape[1])])
        # With fewer labels than features, most of their covariance is guesswork.
        within = _covariance(known - means[labels], RIDGE + 0.2 * known.shape[1] / len(known))
        # Measured from each image's own class, so that another mix of classes is no departure.
        departure = (others - means[pool["logits"].argmax(1)]).mean(0)
        direction = np.linalg.solve(_covariance(others - others.mean(0), RIDGE), departure)
        whitening = np.linalg.cholesky(np.linalg.inv(within))
        return cls(*(x.astype(np.float32) for x in (means, whitening, direction)))

    def __call__(self, outputs: Arrays) -> Float[Any, "images 4"]:
        """Log Mahalanobis distance, the pool's direction, energy and the unknown head's logit."""
        v, logits = unit(outputs["features"]), outputs["logits"]
        xp = v.__array_namespace__()
        white, centres = v @ self.whitening, self.means @ self.whitening
        squares = (white**2).sum(1)[:, None] - 2 * white @ centres.T + (centres**2).sum(1)
        distance = xp.log(xp.maximum(squares.min(1), 1e-6))
        along = (v - xp.asarray(self.means)[logits.argmax(1)]) @ self.direction
        top = logits.max(1)
        energy = -top - xp.log(xp.exp(logits - top[:, None]).sum(1))
        return xp.stack([distance, along, energy, outputs["unknown"][:, 0]], axis=1)


@storable
@flax.struct.dataclass
class Screen:
    """A soft maximum of two mixes of the signs.

    The first finds the unknown classes that the pool held. The second is the distance alone, which
    also finds those that it never held.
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
    """For a classifier trained apart: another model's screen flags, and the doubt ranks.

    Images on one side of the screen's threshold are ordered as the classifier alone orders them.
    """

    screened_by: Model
    screen: Detector
    threshold: float
    mirror: bool = flax.struct.field(pytree_node=False)

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        screened = self.screened_by.averaged(images, self.mirror)
        flagged = self.screen(self.screened_by, images, screened) > self.threshold
        odds = doubt(outputs["logits"])
        return jnp.where(flagged, 1, -1) + odds / (10 + jnp.abs(odds))


def _covariance(centred: np.ndarray, ridge: float) -> np.ndarray:
    covariance = centred.T @ centred / len(centred)
    return covariance + (ridge * covariance.diagonal().mean() + 1e-8) * np.eye(len(covariance))
