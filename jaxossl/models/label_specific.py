"""BDMatch's network: each class attends to the backbone's last feature map, and has one logit."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxossl.errors import InputError
from jaxossl.models.heads import glorot
from jaxossl.models.network import Outputs
from jaxossl.models.normalisation import batch_norm
from jaxossl.models.wideresnet import SLOPE
from jaxossl.storage import storable

ATTENTION_HEADS = 4


@storable
class Unpooled(nn.Module):
    """A backbone's features, followed by a token for each position of its last feature map.

    That map is the output of its last block or convolution, after a BatchNorm and a leaky ReLU of
    its own. If it is not as wide as the features, a linear layer makes it so.
    """

    backbone: nn.Module

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Float[Array, "batch tokens width"]:
        maps = []

        def record(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            output, layer = call(*args, **kwargs), context.module
            # Our BatchNorm is a layer in evaluation only, so it must never count.
            is_layer = layer.parent is self.backbone and not isinstance(layer, nn.BatchNorm)
            if is_layer and getattr(output, "ndim", 0) == 4:
                maps.append(output)
            return output

        with nn.intercept_methods(record):
            features = self.backbone(images, train)
        if not maps:
            raise InputError(
                f"bdmatch attends to a feature map, but no layer of {type(self.backbone).__name__} "
                "returns one. Choose a convolutional backbone."
            )
        tokens = maps[-1].reshape(len(images), -1, maps[-1].shape[-1])
        tokens = batch_norm(tokens, train, "bn", slope=SLOPE)
        if tokens.shape[-1] != features.shape[-1]:
            tokens = nn.Dense(features.shape[-1], dtype=tokens.dtype, name="widen")(tokens)
        return jnp.concatenate([features[:, None], tokens], axis=1)


@storable
class Pooled(nn.Module):
    """As the head "features", it puts the backbone's own in the place of `Unpooled`'s tokens."""

    def __call__(self, outputs: Outputs, train: bool = False) -> Float[Array, "batch width"]:
        return outputs["features"][:, 0]


@storable
class LabelSpecific(nn.Module):
    """For each class, LayerNorm(features + what its learned query gathers from `Unpooled`'s map).

    In training, a share `drop_path` of the images goes without the second part.
    """

    classes: int
    drop_path: float

    @nn.compact
    def __call__(
        self, outputs: Outputs, train: bool = False
    ) -> Float[Array, "batch classes width"]:
        pooled, tokens = jnp.split(outputs["features"], [1], axis=1)
        width = tokens.shape[-1]

        def by_head(x: Array) -> Array:
            return x.reshape(*x.shape[:-1], math.gcd(ATTENTION_HEADS, width), -1)

        queries = self.param("queries", nn.initializers.normal(1.0), (self.classes, width))
        queries = by_head(nn.Dense(width, name="query")(queries))
        keys = by_head(nn.Dense(width, name="key")(tokens))
        weights = jax.nn.softmax(
            jnp.einsum("khd,bthd->bkht", queries, keys) / keys.shape[-1] ** 0.5
        )
        gathered = jnp.einsum("bkht,bthd->bkhd", weights, by_head(tokens))
        gathered = gathered.reshape(len(tokens), self.classes, width)
        gathered = nn.Dropout(self.drop_path, broadcast_dims=(1, 2))(gathered, not train)
        return nn.LayerNorm(1e-6, name="norm")(pooled + gathered)


@storable
class BinaryLogits(nn.Module):
    """Each class's log-odds from its row of the head "specific": a vote for, less one against."""

    @nn.compact
    def __call__(self, outputs: Outputs, train: bool = False) -> Float[Array, "batch classes"]:
        x = outputs["specific"]
        _, classes, width = x.shape
        kernel_for, kernel_against = (
            self.param(name, glorot, (width, classes)) for name in ("for", "against")
        )
        bias_for, bias_against = jnp.split(
            self.param("bias", nn.initializers.zeros, 2 * classes), 2
        )
        return jnp.einsum("bkw,wk->bk", x, kernel_for - kernel_against) + bias_for - bias_against
