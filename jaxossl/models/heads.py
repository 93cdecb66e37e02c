"""Heads. Each reads one of the network's outputs so far, by default the features."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from jaxossl.models.network import Network, Outputs
from jaxossl.storage import storable
from jaxossl.vectors import ANY_LENGTH, unit

glorot = nn.initializers.variance_scaling(1.0, "fan_avg", "normal")


@storable
class Linear(nn.Module):
    """One dense layer, with parameters "kernel" (in, out) and "bias"."""

    size: int
    bias: bool = True
    source: str = "features"

    @nn.compact
    def __call__(self, outputs: Outputs, train: bool = False) -> Array:
        x = outputs[self.source]
        y = x @ self.param("kernel", glorot, (x.shape[-1], self.size))
        return y + self.param("bias", nn.initializers.zeros, (self.size,)) if self.bias else y


@storable
class Mlp(nn.Module):
    """Two dense layers round a (leaky) ReLU. `hidden` defaults to the width of the input."""

    size: int
    hidden: int | None = None
    slope: float = 0.0
    source: str = "features"

    @nn.compact
    def __call__(self, outputs: Outputs, train: bool = False) -> Array:
        x = outputs[self.source]
        x = nn.leaky_relu(nn.Dense(self.hidden or x.shape[-1], name="hidden")(x), self.slope)
        return nn.Dense(self.size, name="out")(x)


@storable
class UnitLinear(nn.Module):
    """A dense layer on the features at length 1, with parameters "kernel" and "bias"."""

    size: int

    @nn.compact
    def __call__(self, outputs: Outputs, train: bool = False) -> Array:
        x = unit(outputs["features"], ANY_LENGTH)
        kernel = self.param("kernel", nn.initializers.zeros, (x.shape[-1], self.size))
        bias = self.param("bias", nn.initializers.zeros, (self.size,))
        return jnp.matmul(x, kernel, precision="highest") + bias


def linear_classifier(network: Network) -> Linear | None:
    """The head "logits", if it is one linear layer on the features."""
    head = dict(network.heads).get("logits")
    return head if isinstance(head, Linear) and head.source == "features" else None
