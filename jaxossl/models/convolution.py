"""Convolution with PyTorch's padding, in the form that the device runs fastest."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxossl import runtime
from jaxossl.models import folding
from jaxossl.models.cpu.convolution import convolve_on_cpu

Maps = Float[Array, "batch height width channels"]
_ONLY_PLAIN = contextvars.ContextVar("only_plain", default=False)


def convolve(
    x: Maps, kernel: Float[Array, "k k channels features"], stride: int, train: bool
) -> Maps:
    """Pads by k // 2 on every side. With `train`, a CPU can differentiate in reverse mode only."""
    if not _ONLY_PLAIN.get():
        if runtime.on_cpu():
            return convolve_on_cpu(x, kernel, stride, train)
        groups = folding.GROUPS.get(kernel.shape[1:])
        has_spare_arithmetic = runtime.on_hopper() and x.dtype == jnp.bfloat16
        if groups and has_spare_arithmetic and x.shape[2] % (stride * groups[0]) == 0:
            return folding.convolve_folded(x, kernel, stride, *groups)
    padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


@contextlib.contextmanager
def plain_convolutions() -> Iterator[None]:
    """Trace convolutions as convolutions, for code that reads a network's operations."""
    token = _ONLY_PLAIN.set(True)
    try:
        yield
    finally:
        _ONLY_PLAIN.reset(token)
