"""PAF's unknown score as a stored detector."""

from functools import partial
from typing import Literal

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxossl import augment
from jaxossl.models.network import Model, Outputs
from jaxossl.scores import perturbation
from jaxossl.scores.detectors import Scores
from jaxossl.storage import storable

Representation = Literal["projection", "features", "probabilities"]
Perturbation = Literal["jitter", "weak", "affine"]
Statistic = Literal["instability", "confidence_variance"]
PERTURBATIONS: dict[str, augment.View] = {
    "jitter": augment.jitter,
    "weak": augment.weak,
    "affine": augment.affine,
}
TINY = 1e-30  # a view can equal the image, and log 0 would wreck Otsu's threshold


@storable
@flax.struct.dataclass
class Instability:
    """The logarithm of R, or of the max-softmax's variance, over `count` fixed perturbations.

    `space` is the output of the network on which R is measured.
    """

    statistic: Statistic = flax.struct.field(pytree_node=False)
    space: Representation = flax.struct.field(pytree_node=False)
    view: Perturbation = flax.struct.field(pytree_node=False)
    count: int = flax.struct.field(pytree_node=False)
    mirror: bool = flax.struct.field(pytree_node=False)

    @property
    def passes(self) -> int:
        return self.count + 1

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        def output(name: str, images: Array) -> Array:
            return (
                jax.nn.softmax(model(images)["logits"])
                if name == "probabilities"
                else model(images)[name]
            )

        view = PERTURBATIONS[self.view]
        views = perturbation.fixed_views(view, images, self.count, mirror=self.mirror)
        if self.statistic == "instability":
            score = perturbation.instability(partial(output, self.space), images, views)
        else:
            score = perturbation.confidence_variance(partial(output, "logits"), images, views)
        return jnp.log(score + TINY)
