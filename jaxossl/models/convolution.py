"""Convolution with PyTorch's padding. On a CPU it takes the forms that XLA runs fastest there."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxossl import runtime

Maps = Float[Array, "batch height width channels"]
Kernel = Float[Array, "k k channels features"]

_ONLY_PLAIN = contextvars.ContextVar("only_plain", default=False)
FEW_CHANNELS = 4
CACHE_BYTES, MOST_PARTS = 2**19, 16  # more parts would gain little, and compile slowly
CORE_BYTES = 2**22  # a smaller part is not worth copying to give a core its own


def convolve(x: Maps, kernel: Kernel, stride: int, train: bool) -> Maps:
    """Pads by k // 2 on every side. With `train`, a CPU can differentiate in reverse mode only."""
    k, (_, height, width, channels) = len(kernel), x.shape
    if not runtime.on_cpu() or _ONLY_PLAIN.get():
        return _plain(x, kernel, stride)
    if -(-max(height, width) // stride) < k:
        return _as_matrix(x, kernel, stride)
    if stride == 2 and channels <= FEW_CHANNELS and k > 1 and height % 2 == width % 2 == 0:
        (x, kernel), stride = _fold_pixels(x, kernel), 1
    if train and jax.device_count() == 1:
        return _in_parts(x, kernel, stride)
    return _plain(x, kernel, stride)


@contextlib.contextmanager
def plain_convolutions() -> Iterator[None]:
    """Trace convolutions as convolutions, for code that reads a network's operations."""
    token = _ONLY_PLAIN.set(True)
    try:
        yield
    finally:
        _ONLY_PLAIN.reset(token)


def _plain(x: Maps, kernel: Kernel, stride: int) -> Maps:
    padding = [(len(kernel) // 2,) * 2] * 2
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


def _as_matrix(x: Maps, kernel: Kernel, stride: int) -> Maps:
    """For maps smaller than the kernel, which XLA convolves 50 times slower."""
    k, (_, height, width, channels) = len(kernel), x.shape
    padded = jnp.pad(x, [(0, 0), (k // 2, k // 2), (k // 2, k // 2), (0, 0)])
    taps = [padded[:, i : i + height : stride, j : j + width : stride] for i, j in np.ndindex(k, k)]
    return jnp.concatenate(taps, axis=-1) @ kernel.reshape(k * k * channels, -1)


def _fold_pixels(x: Maps, kernel: Kernel) -> tuple[Maps, Kernel]:
    """Fold 2×2 pixels into channels, making stride 2 stride 1: XLA is slow on few channels."""

    def fold(maps: Maps) -> Maps:
        count, height, width, channels = maps.shape
        blocks = maps.reshape(count, height // 2, 2, width // 2, 2 * channels).swapaxes(2, 3)
        return blocks.reshape(count, height // 2, width // 2, 4 * channels)

    before = len(kernel) // 2 % 2  # so that the kernel's centre starts its middle block
    padded = jnp.pad(kernel, [(before, before + 1)] * 2 + [(0, 0)] * 2)
    return fold(x), jnp.moveaxis(fold(jnp.moveaxis(padded, 3, 0)), 0, 3)


def _split(part_bytes: int, most: int, *arrays: Maps) -> Iterator[tuple[Maps, ...]]:
    x = arrays[0]
    count = int(np.clip(x.size * x.dtype.itemsize // part_bytes, 1, min(most, len(x))))
    return zip(*(jnp.array_split(array, count) for array in arrays), strict=True)


def _by_core(function: Callable[..., Maps], *arrays: Maps) -> Maps:
    """XLA gives a convolution of few channels one thread, but runs independent ones at once."""
    parts = _split(CORE_BYTES, min(os.cpu_count() or 1, MOST_PARTS), *arrays)
    return jnp.concatenate([function(*part) for part in parts])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _in_parts(x: Maps, kernel: Kernel, stride: int) -> Maps:
    return _by_core(lambda x: _plain(x, kernel, stride), x)


def _forward(x: Maps, kernel: Kernel, stride: int) -> tuple[Maps, tuple[Maps, Kernel]]:
    return _in_parts(x, kernel, stride), (x, kernel)


def _backward(stride: int, saved: tuple[Maps, Kernel], g: Maps) -> tuple[Maps, Any]:
    x, kernel = saved

    def pull_back(x: Maps, g: Maps) -> tuple[Maps, Kernel]:
        return jax.vjp(functools.partial(_plain, stride=stride), x, kernel)[1](g)

    # The kernel's gradient transposes the batch: up to twice as fast in parts that fit the cache.
    to_kernel = sum(pull_back(*part)[1] for part in _split(CACHE_BYTES, MOST_PARTS, x, g))
    return _by_core(lambda x, g: pull_back(x, g)[0], x, g), to_kernel


_in_parts.defvjp(_forward, _backward)
