"""Detectors: an unknown score together with its fitted state, as a model stores it."""

from typing import Protocol

import flax.struct
from jaxtyping import Array, Float

from jaxossl.models.network import Model, Outputs
from jaxossl.scores import confidence
from jaxossl.storage import storable

Scores = Float[Array, " batch"]


class Detector(Protocol):
    """A pytree that scores a batch under `jax.jit`. Higher means more likely unknown."""

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores: ...


def passes_of(detector: Detector) -> int:
    """How many views of each image the detector runs through a network. It sets the batch size."""
    return getattr(detector, "passes", 1)


@storable
@flax.struct.dataclass
class Softmax:
    """The max-softmax score, for methods that define no score."""

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        return confidence.max_softmax_score(outputs["logits"])
