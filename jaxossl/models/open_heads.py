"""Heads that the baselines use to tell unknown images from known ones."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxossl.models.heads import glorot
from jaxossl.models.network import Outputs
from jaxossl.models.normalisation import batch_norm
from jaxossl.storage import storable
from jaxossl.vectors import cosines


@storable
class OneVsAll(nn.Module):
    """A two-way softmax for each class, given as the log-odds that the image belongs to it.

    The kernel's first `classes` columns vote against, and the rest for.
    """

    classes: int
    source: str = "features"

    @nn.compact
    def __call__(self, outputs: Outputs, train: bool = False) -> Float[Array, "batch classes"]:
        x = outputs[self.source]
        kernel = self.param("kernel", glorot, (x.shape[-1], 2 * self.classes))
        outlier, inlier = jnp.split(x @ kernel, 2, axis=-1)
        return inlier - outlier


@storable
class CosineLogits(nn.Module):
    """`scale` times the cosine between the features and each output's weights."""

    size: int
    scale: float

    @nn.compact
    def __call__(self, outputs: Outputs, train: bool = False) -> Float[Array, "batch size"]:
        x = outputs["features"]
        return self.scale * cosines(x, self.param("kernel", glorot, (x.shape[-1], self.size)).T)


@storable
class KnownOutputs(nn.Module):
    """The first `classes` logits of the head "open", whose further outputs are novel classes."""

    classes: int

    def __call__(self, outputs: Outputs, train: bool = False) -> Float[Array, "batch classes"]:
        return outputs["open"][:, : self.classes]


@storable
class Matching(nn.Module):
    """T2T's log-odds that an image matches a class. As a head, it asks about the predicted one."""

    classes: int
    width: int = 128

    def __call__(self, outputs: Outputs, train: bool = False) -> Float[Array, " batch"]:
        # Only the pairs that the loss chooses may move BatchNorm's statistics.
        return self.pairs(outputs["features"], outputs["logits"].argmax(axis=-1), train=False)

    @nn.compact
    def pairs(
        self, features: Float[Array, "pairs width"], labels: Int[Array, " pairs"], train: bool
    ) -> Float[Array, " pairs"]:
        embedded = nn.Dense(self.width, name="embedding")(jax.nn.one_hot(labels, self.classes))
        x = nn.Dense(self.width, name="hidden")(jnp.concatenate([features, embedded], axis=-1))
        return nn.Dense(1, name="out")(nn.relu(batch_norm(x, train, "bn")))[:, 0]
