"""Convolution with PyTorch's padding, in the form that the device runs fastest."""

import contextlib
import contextvars
from collections.abc import Iterator

from jax import lax

from jaxossl import runtime
from jaxossl.models.cpu.convolution import convolve_on_cpu
from jaxossl.models.folding import fold_columns, gains_from_folding
from jaxossl.models.shapes import Kernel, Maps

_ONLY_PLAIN = contextvars.ContextVar("only_plain", default=False)


def convolve(x: Maps, kernel: Kernel, stride: int, train: bool) -> Maps:
    """Pads by k // 2 on every side. With `train`, a CPU can differentiate in reverse mode only."""
    if not _ONLY_PLAIN.get():
        if runtime.on_cpu():
            return convolve_on_cpu(x, kernel, stride, train)
        if gains_from_folding(x, kernel, stride):
            return convolve(*fold_columns(x, kernel), stride, train).reshape(x.shape)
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
