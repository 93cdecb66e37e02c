"""A convolution with PyTorch's conventions, which computes in the dtype of its input."""

import math

import flax.linen as nn
import jax.numpy as jnp

from jaxossl.models.convolution import convolve
from jaxossl.models.shapes import Maps


class Conv(nn.Module):
    """A square convolution padded by kernel // 2 on every side.

    Flax's "SAME" pads (0, 1) at stride 2, which shifts the output against PyTorch's.
    """

    features: int
    kernel: int
    stride: int = 1
    bias: bool = False

    @nn.compact
    def __call__(self, x: Maps, train: bool = False) -> Maps:
        shape = (self.kernel, self.kernel, x.shape[-1], self.features)
        he_fan_out = nn.initializers.normal(math.sqrt(2 / (self.kernel**2 * self.features)))
        kernel = self.param("kernel", he_fan_out, shape, jnp.float32)
        y = convolve(x, kernel.astype(x.dtype), self.stride, train)
        if self.bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y
