"""Chooses and computes a convolution's form on a CPU.

Both gradients are written as forward convolutions in the usual layout, which is the only
kind that XLA hands to its fast libraries as it stands.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxossl import runtime
from jaxossl.models.cpu.spectral import convolve_spectra
from jaxossl.models.shapes import Kernel, Maps

Groups = Float[Array, "groups images height width channels"]
Padding = tuple[int, int]  # before and after, along both axes

_conv = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))
FEW_CHANNELS = 4
ROW = 2048  # output columns; shorter rows of few features are left to one thread
PART, MOST_PARTS = 32, 24  # a part's images fit the cache; more parts would compile slowly


def convolve_on_cpu(x: Maps, kernel: Kernel, stride: int, train: bool) -> Maps:
    """Pads by k // 2 on every side. With `train`, it can be differentiated in reverse mode only."""
    k, (_, height, width, channels) = len(kernel), x.shape
    if -(-max(height, width) // stride) < k:
        return _as_matrix(x, kernel, stride)
    if k == 3 and stride == 1 and _gains_from_spectra(x):
        return convolve_spectra(x, kernel)
    if stride == 2 and channels <= FEW_CHANNELS and k > 1 and height % 2 == width % 2 == 0:
        (x, kernel), stride = _fold_pixels(x, kernel), 1
    padding = (len(kernel) // 2,) * 2
    return (_trained if train and runtime.on_one_cpu() else _forward)(x, kernel, stride, padding)


def _gains_from_spectra(x: Maps) -> bool:
    """The transforms must cost less than they save, which takes many channels and images."""
    count, height, width, channels = x.shape
    if x.dtype.itemsize < 4 or not runtime.on_one_cpu() or not isinstance(count, int):
        return False
    return count >= PART and channels >= max(32, 2 * height, 2 * width)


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


def _forward(x: Maps, kernel: Kernel, stride: int, padding: Padding) -> Maps:
    count, _, width, _ = x.shape
    if not runtime.threads_by_columns() or not isinstance(count, int) or not count:
        # Without the barrier, XLA repeats a oneDNN convolution for each use of its result.
        return lax.optimization_barrier(_conv(x, kernel, (stride, stride), [padding] * 2))
    # Joining n images makes rows long enough to be shared among threads.
    n = max(n for n in range(1, -(-ROW * stride // width) + 1) if count % n == 0)
    groups = x.reshape(-1, n, *x.shape[1:])
    if stride == 1:
        y = _interleaved(groups, kernel, padding)
    else:
        y = _side_by_side(groups, kernel, stride, padding)
    # Without this one, XLA sums BatchNorm's squares in the groups' shape, which is far slower.
    return lax.optimization_barrier(y.reshape(count, *y.shape[2:]))


def _interleaved(x: Groups, kernel: Kernel, padding: Padding) -> Groups:
    groups, n, height, _, channels = x.shape
    x = jnp.moveaxis(x, 1, 3).reshape(groups, height, -1, channels)
    y = _conv(x, kernel, (1, 1), [padding, (n * padding[0], n * padding[1])], rhs_dilation=(1, n))
    return jnp.moveaxis(y.reshape(*y.shape[:2], -1, n, y.shape[3]), 3, 1)


def _side_by_side(x: Groups, kernel: Kernel, stride: int, padding: Padding) -> Groups:
    """With a gap of zeros after each image, which keeps the next one in step with the stride."""
    groups, n, height, width, channels = x.shape
    gap = max(padding) + -(width + max(padding)) % stride
    x = jnp.pad(x, [(0, 0)] * 3 + [(0, gap), (0, 0)]).swapaxes(1, 2)
    y = _conv(x.reshape(groups, height, -1, channels), kernel, (stride, stride), [padding] * 2)
    return y.reshape(*y.shape[:2], n, -1, y.shape[3])[:, :, :, : -(-width // stride)].swapaxes(1, 2)


def _to_input(g: Maps, kernel: Kernel, stride: int, padding: Padding, x: Maps) -> Maps:
    """Pixel s·a + r collects g[a + t] · kernel[r + before − s·t]. Each r gets its own channels."""
    k, before, (count, height, width, channels) = len(kernel), padding[0], x.shape
    shifts = np.arange(-((k - 1 - before) // stride), (stride - 1 + before) // stride + 1)
    taps = np.arange(stride) + before - stride * shifts[:, None]
    taps = np.where((taps >= 0) & (taps < k), taps, k)  # tap k is the zero that is padded on
    kernel = jnp.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)])
    kernel = kernel[taps[:, None, :, None], taps[None, :, None, :]]
    kernel = jnp.moveaxis(kernel, -1, 2).reshape(len(shifts), len(shifts), g.shape[3], -1)
    y = _trained(g, kernel, 1, (-int(shifts[0]), int(shifts[-1])))
    y = y.reshape(*g.shape[:3], stride, stride * channels).swapaxes(2, 3)
    return y.reshape(count, g.shape[1] * stride, -1, channels)[:, :height, :width]


def _to_kernel(x: Maps, g: Maps, k: int, stride: int, padding: Padding) -> Kernel:
    """Convolve x with g, summing over images as if they were channels. Channels join columns."""
    channels, before = x.shape[3], padding[0]
    below, right = (stride * (g.shape[i] - 1) + k - before - x.shape[i] for i in (1, 2))
    edges = [(before, below), (before * channels, right * channels)]
    steps = (stride, stride * channels)
    parts = min(-(-len(x) // PART), MOST_PARTS)
    size = 2 * -(-len(x) // (2 * parts))  # bfloat16 is multiplied in pairs

    def in_parts(maps: Maps) -> Array:
        filled = jnp.pad(maps, [(0, parts * size - len(maps))] + [(0, 0)] * 3)
        return filled.reshape(parts, size, *maps.shape[1:])

    images = in_parts(x).reshape(parts, size, -1).mT.reshape(parts, x.shape[1], -1, size)
    slopes = jnp.moveaxis(in_parts(g), 1, 3)
    if x.dtype == jnp.bfloat16:  # oneDNN takes the parts as a third axis
        layout = ("NDHWC", "DHWIO", "NDHWC")
        total = lax.conv_general_dilated(
            images[None], slopes, (1, 1, 1), [(0, 0), *edges], None, (1, *steps), layout
        )
        return total.reshape(k, k, channels, -1)
    terms = (
        _conv(images[part, None], slopes[part], (1, 1), edges, rhs_dilation=steps)
        for part in range(parts)
    )
    return functools.reduce(jnp.add, terms).reshape(k, k, channels, -1)


# The three are each other's gradients, so second derivatives take the fast forms too.
_trained = jax.custom_vjp(_forward, nondiff_argnums=(2, 3))
_kernel_gradient = jax.custom_vjp(_to_kernel, nondiff_argnums=(2, 3, 4))
_trained.defvjp(
    lambda x, kernel, *how: (_trained(x, kernel, *how), (x, kernel)),
    lambda stride, padding, saved, g: (
        _to_input(g, saved[1], stride, padding, saved[0]),
        _kernel_gradient(saved[0], g, len(saved[1]), stride, padding),
    ),
)
_kernel_gradient.defvjp(
    lambda x, g, *how: (_kernel_gradient(x, g, *how), (x, g)),
    lambda _, stride, padding, saved, kernel: (
        _to_input(saved[1], kernel, stride, padding, saved[0]),
        _trained(saved[0], kernel, stride, padding),
    ),
)
