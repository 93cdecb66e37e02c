"""Detectors that read a head. All give log-odds, as float32 rounds probabilities into ties."""

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxossl.models.network import Model, Outputs
from jaxossl.scores.detectors import Scores
from jaxossl.storage import storable


@storable
@flax.struct.dataclass
class OneVsAllRejection:
    """The log-odds that the predicted class's detector, in the head "ova", rejects the image."""

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        predicted = outputs["logits"].argmax(axis=-1, keepdims=True)
        return -jnp.take_along_axis(outputs["ova"], predicted, axis=-1)[:, 0]


@storable
@flax.struct.dataclass
class NovelOutputs:
    """The log-odds of the outputs that the head "open" has beyond the known classes."""

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        known, novel = jnp.split(outputs["open"], [outputs["logits"].shape[-1]], axis=-1)
        return jax.nn.logsumexp(novel, axis=-1) - jax.nn.logsumexp(known, axis=-1)
