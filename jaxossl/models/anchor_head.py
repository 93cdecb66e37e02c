"""A classifier and a detector for a teacher that was imported without either."""

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxossl.models.network import Model, Outputs
from jaxossl.storage import storable
from jaxossl.vectors import cosines


@storable
class NearestAnchors(nn.Module):
    """WAD's c_k: the projection's cosine to the nearest of `count` anchors that has class k."""

    classes: int
    count: int

    @nn.compact
    def __call__(self, outputs: Outputs, train: bool = False) -> Float[Array, "batch classes"]:
        z = outputs["projection"]
        anchors = self.variable("constants", "anchors", jnp.zeros, (self.count, z.shape[-1]))
        labels = self.variable("constants", "labels", jnp.zeros, self.count, jnp.int32)
        return jax.ops.segment_max(cosines(anchors.value, z), labels.value, self.classes).T


@storable
@flax.struct.dataclass
class FarFromAnchors:
    """WAD's −p, where the logits are those of `NearestAnchors`."""

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Float[Array, " batch"]:
        return -outputs["logits"].max(axis=-1)
