"""Convolution."""

from jax import lax
from jaxtyping import Array


def convolve(x: Array, kernel: Array, stride: int, train: bool) -> Array:
    pad = len(kernel) // 2
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), [(pad, pad)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
