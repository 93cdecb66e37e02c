"""The unknown score on frozen features. The same code runs in NumPy, to fit it, and in JAX."""

from typing import Any

import flax.struct
import jax
import numpy as np
from jaxtyping import Array, Float

from jaxossl.models.network import Outputs
from jaxossl.storage import storable
from jaxossl.vectors import ANY_LENGTH, X, unit

# A kernel is exp(sharpness·(cosine − 1)).
VOTE_SHARPNESS, DENSITY_SHARPNESS, ANSWER_SHARPNESS, CLASS_SHARPNESS = 2.0, 5.0, 15.0, 10.0
SAME_IMAGE_GAP = 0.01  # a pool image within this cosine distance is taken for the query itself
WIDENING = 0.35  # of a class's scores, for each unit of its allowance
Points = Float[np.ndarray, "points short"]


@storable
@flax.struct.dataclass
class Space:
    """A projection of unit-length features to short unit vectors, which are compared by cosine."""

    mean: Float[np.ndarray, " width"]
    projection: Float[np.ndarray, "width short"]

    def __call__(self, features: X) -> X:
        return unit((features - self.mean) @ self.projection)


@storable
@flax.struct.dataclass
class Signs:
    """Five raw scores of an image, each higher for unknown images.

    - crowding: the log of the pool's density over that of the labeled images.
    - vote: minus the kernel ridge regression of how known the pool images look.
    - prototype: minus the cosine to the closest class's labeled mean, after the projection.
    - class mean: the same with the self-trained means, on the whole features.
    - nearest: minus the cosine to the nearest labeled image, on the whole features.

    Stored models hold the names of this class and its fields, so they cannot change.

    Attributes:
        space: The projection. All `Points` here have gone through it.
        anchors: The pool images that were fitted on.
        votes: The regression's coefficients.
        own_votes: What each pool image adds to the regression at its own place.
        labeled_weights: They mix the classes about as the pool does, so that a class that is
            common there does not look crowded.
    """

    space: Space
    anchors: Points
    votes: Float[np.ndarray, " pool"]
    own_votes: Float[np.ndarray, " pool"]
    labeled: Points
    labeled_weights: Float[np.ndarray, " labeled"]
    prototypes: Points
    class_means: Float[np.ndarray, "classes width"]
    labeled_features: Float[np.ndarray, "labeled width"]

    def __call__(self, features: X) -> X:
        """From unit-length features to (batch, 5). A pool image is left out of its own scores."""
        xp = features.__array_namespace__()
        points = self.space(features)
        gaps = 1 - points @ self.anchors.T
        # The weight fades in, because with a test for equality, rounding could change a score.
        other = xp.clip(gaps / SAME_IMAGE_GAP, 0, 1)
        pool_density = (xp.exp(-DENSITY_SHARPNESS * gaps) * other).mean(axis=1) + 1e-6
        to_labeled = xp.exp(DENSITY_SHARPNESS * (points @ self.labeled.T - 1))
        crowding = xp.log(pool_density / (to_labeled @ self.labeled_weights))

        itself = 1 - other
        own = itself @ self.own_votes / xp.maximum(itself.sum(axis=1), 1)
        vote = xp.exp(-VOTE_SHARPNESS * gaps) @ self.votes - own

        prototype = (points @ self.prototypes.T).max(axis=1)
        centre = self.class_means.mean(axis=0)
        class_mean = (unit(features - centre) @ unit(self.class_means - centre).T).max(axis=1)
        nearest = (features @ self.labeled_features.T).max(axis=1)
        return xp.stack([crowding, -vote, -prototype, -class_mean, -nearest], axis=1)


@storable
@flax.struct.dataclass
class FrozenDetector:
    """The log-sum-exp of weighted sums of the raw scores, raised near images answered `unknown`.

    Attributes:
        signs: Computes the raw scores.
        answered: The images that the user answered `unknown` for.
        allowances: What is taken off the score near each class. Fewer labels cover less of a
            class, so its images look less familiar. None in models of 0.2.0.
    """

    signs: Signs
    weights: Float[np.ndarray, "scores sums"]
    offsets: Float[np.ndarray, " sums"]
    answered: Points
    allowances: Float[np.ndarray, " classes"] | None = None

    def __call__(self, model: Any, images: Any, outputs: Outputs) -> Float[Array, " batch"]:
        with jax.default_matmul_precision("highest"):
            return self.score(unit(outputs["features"], ANY_LENGTH))

    def score(self, features: X) -> X:
        """From unit-length features. Higher means more likely unknown."""
        xp = features.__array_namespace__()
        sums = self.signs(features) @ self.weights + self.offsets
        top = sums.max(axis=1, keepdims=True)
        score = top[:, 0] + xp.log(xp.exp(sums - top).sum(axis=1))
        points = self.signs.space(features)
        if self.allowances is not None:
            closeness = xp.exp(CLASS_SHARPNESS * (points @ self.signs.prototypes.T - 1))
            allowance = closeness @ self.allowances / closeness.sum(axis=1)
            # Such a class's scores also spread more, as its labels miss whole kinds of image.
            score = (score - allowance) / (1 + WIDENING * allowance)
        return score + answer_evidence(points, self.answered, self.signs.labeled)


def answer_evidence(points: X, answered: Points, labeled: Points) -> X:
    """−log of the labeled images' share among the nearby images that have any answer."""
    xp = points.__array_namespace__()
    unknown, known = (
        xp.exp(ANSWER_SHARPNESS * (points @ others.T - 1)).sum(axis=1)
        for others in (answered, labeled)
    )
    return xp.log1p(unknown / known)
