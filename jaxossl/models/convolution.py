"""Convolution with PyTorch's padding, in the forms that XLA runs fastest."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxossl import runtime

Maps = Float[Array, "batch height width channels"]
Kernel = Float[Array, "k k channels features"]


def convolve(x: Maps, kernel: Kernel, stride: int, train: bool) -> Maps:
    if runtime.on_cpu() and -(-max(x.shape[1:3]) // stride) < len(kernel):
        return _as_matrix(x, kernel, stride)
    return _plain(x, kernel, stride)


def _plain(x: Maps, kernel: Kernel, stride: int) -> Maps:
    padding = [(len(kernel) // 2,) * 2] * 2
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


def _as_matrix(x: Maps, kernel: Kernel, stride: int) -> Maps:
    """For maps smaller than the kernel, which XLA's CPU back end convolves 50 times slower."""
    k, (_, height, width, channels) = len(kernel), x.shape
    padded = jnp.pad(x, [(0, 0), (k // 2, k // 2), (k // 2, k // 2), (0, 0)])
    taps = [padded[:, i : i + height : stride, j : j + width : stride] for i, j in np.ndindex(k, k)]
    return jnp.concatenate(taps, axis=-1) @ kernel.reshape(k * k * channels, -1)
