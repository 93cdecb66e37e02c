"""The input scalings of WAD's student, which add noise in training."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from jaxossl.models.scaling import Standardise
from jaxossl.storage import storable

NORM, RIDGE = 55.0, 0.1
MOST_VALUES = 48 * 48 * 3  # of one image; the matrix grows with their square
FIT_ROWS = 4096


def normalise_contrast(pixels: Float[Array, "batch values"]) -> Float[Array, "batch values"]:
    """Each row at mean 0 and length 55. A flat image becomes zero."""
    # Without the first shift, the mean's rounding error would be blown up to length 55.
    shifted = pixels - pixels[:, :1]
    centred = shifted - shifted.mean(axis=1, keepdims=True)
    return NORM * centred / ((centred**2).sum(axis=1, keepdims=True) + 1e-20) ** 0.5


@storable
class Whiten(nn.Module):
    """Global contrast normalisation, then ZCA: (x − μ)(C + 0.1 I)^(−1/2).

    Attributes:
        noise: The standard deviation of the Gaussian noise that training adds afterwards.
    """

    noise: float = 0.0

    @nn.compact
    def __call__(self, images: Float[Array, "batch h w c"], train: bool = False) -> Array:
        size = math.prod(images.shape[1:])
        mean = self.variable("constants", "mean", jnp.zeros, size, jnp.float32)
        matrix = self.variable("constants", "matrix", jnp.eye, size, size, 0, jnp.float32)
        white = (normalise_contrast(images.reshape(-1, size)) - mean.value) @ matrix.value
        return _add_noise(self, white.reshape(images.shape), train)

    @nn.nowrap
    def fit(self, images: UInt8[np.ndarray, "n height width channels"]) -> dict[str, np.ndarray]:
        """The "constants" for a sample of the training images."""
        size = math.prod(images.shape[1:])
        mean, moments = np.zeros(size), np.zeros((size, size))
        for start in range(0, len(images), FIT_ROWS):
            rows = normalise_contrast(images[start : start + FIT_ROWS].reshape(-1, size) / 255)
            mean += rows.sum(axis=0) / len(images)
            moments += rows.T @ rows / len(images)
        variances, axes = np.linalg.eigh(moments - np.outer(mean, mean))
        matrix = axes / np.sqrt(variances + RIDGE) @ axes.T
        return {"mean": mean.astype(np.float32), "matrix": matrix.astype(np.float32)}


@storable
class NoisyStandardise(Standardise):
    """`Standardise`, with `Whiten`'s noise."""

    noise: float = 0.0

    def __call__(self, images: Float[Array, "... channels"], train: bool = False) -> Array:
        return _add_noise(self, super().__call__(images), train)


def _add_noise(scaling: Whiten | NoisyStandardise, images: Array, train: bool) -> Array:
    if not (train and scaling.noise):
        return images
    key = scaling.make_rng("dropout")
    return images + scaling.noise * jax.random.normal(key, images.shape, images.dtype)
