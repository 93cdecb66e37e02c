"""OpenCoS's score: how far a self-supervised projection lies from every class's mean."""

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxossl.models.network import Model, Outputs
from jaxossl.scores.detectors import Scores
from jaxossl.scores.features import unit
from jaxossl.storage import storable


@storable
@flax.struct.dataclass
class PrototypeDistance:
    """Minus the greatest cosine between the `encoder`'s projection and a prototype."""

    encoder: Model
    prototypes: Float[Array, "classes width"]

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        return -self.cosines(self.encoder(images)["projection"]).max(axis=-1)

    def cosines(self, projections: ArrayLike) -> Float[Array, "batch classes"]:
        return unit(jnp.asarray(projections)) @ unit(self.prototypes).T
