"""A 3×3 convolution of small maps as products of their spectra, for a CPU in float32.

A whole map is one tile. With one more row and column of zeros, a cyclic convolution is the padded
one, and it takes under 2.4 products a pixel instead of 9. That is as few as Winograd's F(4×4)
takes, but these transforms lose no precision and need no overlapping tiles.

All is real. At one frequency, let an input pixel, an output pixel and a tap have the phases α, β
and γ. Three products then stand for a complex one, as with s = 0, 2π/3 and 4π/3,

    cos(α − β − γ) = 4/3 · Σ cos(α + s) · cos(β − s) · cos(γ − s).
"""

import itertools

import numpy as np
from jaxtyping import Array, Float

Matrix = Float[np.ndarray, "*groups rows columns"]
# Into the spectrum, from the kernel's taps to its spectrum, and back to pixels.
Transforms = tuple[list[Matrix], Matrix, list[Matrix]]

THIRDS = 2 * np.pi * np.arange(3) / 3
TAPS = np.array(list(itertools.product((-1, 0, 1), repeat=2)))
MOST_AT_ONCE = 64  # pixels; larger maps are transformed one axis at a time


def convolve_spectra(
    x: Float[Array, "batch height width channels"], kernel: Float[Array, "3 3 channels features"]
) -> Float[Array, "batch height width features"]:
    """Stride 1, padded by 1. JAX's own derivatives of it are as fast."""
    count, height, width, channels = x.shape
    plan = _at_once if height * width <= MOST_AT_ONCE else _by_axis
    there, taps, back = plan(height, width)
    # With pixels first, a transform is a matrix product with long rows.
    pixels = x.reshape(count, -1, channels).swapaxes(0, 1)
    spectra = _transform(there, pixels).reshape(-1, count, channels)
    products = spectra @ _transform([taps], kernel).reshape(-1, *kernel.shape[2:])
    y = _transform(back, products).reshape(height * width, count, -1)
    return y.swapaxes(0, 1).reshape(count, height, width, -1)


def _transform(matrices: list[Matrix], x: Array) -> Array:
    for matrix in matrices:
        x = matrix.astype(x.dtype) @ x.reshape(*matrix.shape[:-2], matrix.shape[-1], -1)
    return x


def _at_once(height: int, width: int) -> Transforms:
    periods, pixels = np.array([height + 1, width + 1]), np.array(list(np.ndindex(height, width)))
    terms = []
    for index in np.ndindex(*periods):
        conjugate = tuple(-np.array(index) % periods)
        if index == conjugate:  # a real frequency needs one product
            terms += [(*index, 0, 1)]
        elif index < conjugate:
            terms += [(*index, shift, 8 / 3) for shift in THIRDS]
    indices, shifts, weights = np.split(np.array(terms), [2, 3], axis=1)
    frequencies = 2 * np.pi * indices / periods
    phases = frequencies @ pixels.T
    taps = np.cos(frequencies @ TAPS.T - shifts) * weights / periods.prod()
    return [np.cos(phases + shifts)], taps, [np.cos(phases - shifts).T]


def _by_axis(height: int, width: int) -> Transforms:
    # Half a step off, no horizontal frequency is its own conjugate, so all are treated alike.
    count = width // 2 + 1
    across = np.pi * (np.arange(count) + 0.5) / count
    down = np.repeat(2 * np.pi * np.arange(height + 1) / (height + 1), 3)
    shifts = np.tile(THIRDS, height + 1)[:, None]
    horizontal, vertical = np.outer(across, np.arange(width)), np.outer(down, np.arange(height))
    rows = np.tile(np.vstack([np.cos(horizontal), np.sin(horizontal)]), (height, 1, 1))

    def columns(phases: Matrix) -> Matrix:
        return np.stack([np.cos(phases), -np.sin(phases)], axis=2).reshape(len(phases), -1)

    phases = (np.outer(down, TAPS[:, 0]) - shifts)[:, None] + np.outer(across, TAPS[:, 1])
    taps = np.cos(phases).reshape(-1, len(TAPS)) * 4 / (3 * count * (height + 1))
    return [rows, columns(vertical + shifts)], taps, [columns(vertical - shifts).T, rows.mT]
