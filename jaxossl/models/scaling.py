"""Input scaling. Its numbers are variables, not literals, so runs share compiled programs."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from jaxossl.storage import storable


@storable
class Standardise(nn.Module):
    """Subtracts each channel's mean and divides by its standard deviation."""

    @nn.compact
    def __call__(self, images: Float[Array, "... channels"], train: bool = False) -> Array:
        shape = images.shape[-1:]
        mean = self.variable("constants", "mean", jnp.zeros, shape, jnp.float32)
        std = self.variable("constants", "std", jnp.ones, shape, jnp.float32)
        return (images - mean.value) / std.value

    @nn.nowrap
    def fit(self, images: UInt8[np.ndarray, "n height width channels"]) -> dict[str, np.ndarray]:
        """The "constants" for a sample of the training images."""
        pixels = images[:: 1 + images.size // 2**22].reshape(-1, images.shape[-1]) / 255
        std = np.maximum(pixels.std(axis=0), 1 / 255)  # identical images have none
        return {"mean": pixels.mean(axis=0).astype(np.float32), "std": std.astype(np.float32)}
