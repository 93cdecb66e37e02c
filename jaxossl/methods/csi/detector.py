"""CSI's score, from contrasting an image's four rotations with those of reference images."""

from functools import partial

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxossl import augment
from jaxossl.methods.shared.rotation import ROTATION
from jaxossl.models.network import Model, Outputs
from jaxossl.scores.detectors import Scores
from jaxossl.scores.perturbation import fixed_views
from jaxossl.storage import storable
from jaxossl.vectors import unit

Projections = Float[Array, "images 4 width"]
RotationLogits = Float[Array, "images 4"]
TINY = 1e-6
_crop = partial(augment.contrastive, area=(0.54, 0.54))


def encode_rotations(
    encoder: Model, images: Array, views: int
) -> tuple[Projections, RotationLogits]:
    """For each rotation of each image, its projection and its own logit, averaged over `views`."""
    rotated, rotations = augment.all_rotations(images)
    crops = fixed_views(_crop, rotated, views, mirror=False)
    outputs = jax.vmap(encoder)(crops)
    projections = outputs["projection"].mean(axis=0).reshape(4, len(images), -1)
    logits = outputs[ROTATION].mean(axis=0)[jnp.arange(len(rotations)), rotations]
    logits = logits.reshape(4, len(images))
    return projections.swapaxes(0, 1), logits.T


@storable
@flax.struct.dataclass
class ShiftedContrast:
    """Minus CSI's inlier score. `projections` and `logits` describe the reference images."""

    encoder: Model
    projections: Projections
    logits: RotationLogits
    views: int = flax.struct.field(pytree_node=False)

    @property
    def passes(self) -> int:
        return 4 * self.views

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        projections, logits = encode_rotations(self.encoder, images, self.views)
        # The image's own norm stays in: CSI's training makes it larger for known images.
        nearest = jnp.einsum("itw,mtw->itm", projections, unit(self.projections)).max(axis=-1)
        usual_norm = jnp.linalg.norm(self.projections, axis=-1).mean(axis=0)
        usual_logit = abs(self.logits.mean(axis=0))
        return -(nearest / (usual_norm + TINY) + logits / (usual_logit + TINY)).mean(axis=-1)
