"""The vision transformer (Dosovitskiy et al., 2021), and DINOv2's (Oquab et al., 2023)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxossl.storage import storable

Tokens = Float[Array, "batch tokens width"]


def _norm(x: Array, epsilon: float, name: str) -> Array:
    return nn.LayerNorm(epsilon, dtype=x.dtype, use_fast_variance=False, name=name)(x)


def _dense(x: Array, features: int, name: str) -> Array:
    return nn.Dense(features, dtype=x.dtype, name=name)(x)


def _gelu(x: Array) -> Array:
    # nn.gelu's exact form goes through erfc, which is more than twice as slow on a CPU.
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


def _attend(query: Tokens, key: Tokens, value: Tokens, heads: int) -> Tokens:
    q, k, v = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in (query, key, value))
    logits = jnp.einsum("bhqd,bhkd->bhqk", q * q.shape[-1] ** -0.5, k)
    weights = nn.softmax(logits.astype(jnp.promote_types(q.dtype, jnp.float32))).astype(q.dtype)
    return jnp.einsum("bhqk,bhkd->bhqd", weights, v).swapaxes(1, 2).reshape(query.shape)


class TransformerBlock(nn.Module):
    """Attention and an MLP, each after a LayerNorm and added to its input."""

    heads: int
    mlp_width: int
    layer_scale: bool
    epsilon: float
    first_token_only: bool

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        width = x.shape[-1]
        y = _norm(x, self.epsilon, "norm1")
        key, value = _dense(y, width, "key"), _dense(y, width, "value")
        if self.first_token_only:
            x, y = x[:, :1], y[:, :1]
        y = _attend(_dense(y, width, "query"), key, value, self.heads)
        x = x + self._scaled(_dense(y, width, "projection"), "scale1")

        y = _dense(_norm(x, self.epsilon, "norm2"), self.mlp_width, "fc1")
        y = _dense(_gelu(y), width, "fc2")
        return x + self._scaled(y, "scale2")

    def _scaled(self, y: Tokens, name: str) -> Tokens:
        if not self.layer_scale:
            return y
        return y * self.param(name, nn.initializers.ones, y.shape[-1:]).astype(y.dtype)


@storable
class VisionTransformer(nn.Module):
    """Maps images to their class token after the last LayerNorm, in the dtype of its input.

    Attributes:
        patch: Side of a patch in pixels.
        layer_scale: A learned factor for each channel of each branch, as in DINOv2.
        epsilon: Of every LayerNorm.
        resize_to_patches: Shrink the images to whole patches. Otherwise pixels past the last
            whole patch are not seen.
    """

    width: int = 384
    depth: int = 12
    heads: int = 6
    mlp_width: int = 1536
    patch: int = 14
    layer_scale: bool = True
    epsilon: float = 1e-6
    resize_to_patches: bool = False

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch h w c"], train: bool = False
    ) -> Float[Array, "batch width"]:
        batch, height, width, channels = images.shape
        rows, columns = height // self.patch, width // self.patch
        seen = batch, rows * self.patch, columns * self.patch, channels
        if self.resize_to_patches and seen != images.shape:
            images = jax.image.resize(images, seen, "cubic")
        x = images[:, : seen[1], : seen[2]]
        x = x.reshape(batch, rows, self.patch, columns, self.patch * channels).swapaxes(2, 3)
        x = _dense(x.reshape(batch, rows * columns, -1), self.width, "patches")

        small = nn.initializers.normal(0.02)
        token = self.param("class_token", small, (self.width,)).astype(x.dtype)
        x = jnp.concatenate([jnp.broadcast_to(token, (batch, 1, self.width)), x], axis=1)
        x = x + self.param("positions", small, x.shape[1:]).astype(x.dtype)
        for index in range(self.depth):
            x = TransformerBlock(
                self.heads,
                self.mlp_width,
                self.layer_scale,
                self.epsilon,
                # Nothing reads the last block's patch tokens, so they are not computed.
                first_token_only=index == self.depth - 1,
                name=f"block{index}",
            )(x)
        return _norm(x[:, 0], self.epsilon, "norm")
