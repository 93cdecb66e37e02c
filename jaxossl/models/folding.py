"""A convolution over groups of columns, for layers too narrow to fill a GPU's matrix units.

Neighbouring columns lie next to each other in memory, so calling them channels moves no data. The
kernel gains zeros, and the result is the same.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

# (kernel side, channels, features): the columns in a group of the output, and of the input.
GROUPS = {(3, 32, 32): (2, 2)}


def convolve_folded(
    x: Float[Array, "batch height width channels"],
    kernel: Float[Array, "k k channels features"],
    stride: int,
    outputs: int,
    inputs: int,
) -> Float[Array, "batch rows columns features"]:
    """Pads by k // 2. `inputs` must divide `stride * outputs`, and that the width."""
    (count, height, width, channels), k = x.shape, len(kernel)
    pad, step = k // 2, stride * outputs // inputs
    # One group of outputs reads `span` groups of inputs, starting `before` its own.
    before = -(-pad // inputs)
    span = before + (stride * (outputs - 1) + pad) // inputs + 1
    starts = [before * inputs - pad + stride * column for column in range(outputs)]
    shifted = [
        jnp.pad(kernel, [(0, 0), (at, span * inputs - k - at), (0, 0), (0, 0)]) for at in starts
    ]
    y = lax.conv_general_dilated(
        x.reshape(count, height, width // inputs, inputs * channels),
        jnp.concatenate(shifted, axis=-1).reshape(k, span, inputs * channels, -1),
        (stride, step),
        [(pad, pad), (before, max(span - before - step, 0))],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return y.reshape(*y.shape[:2], width // stride, kernel.shape[3])
