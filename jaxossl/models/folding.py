"""A 3×3 convolution over pairs of columns, for layers too narrow to fill an H100's matrix units.

Neighbouring columns lie next to each other in memory, so calling them channels moves no data. The
kernel gains zeros, which doubles the arithmetic and leaves the result the same.
"""

import jax.numpy as jnp

from jaxossl import runtime
from jaxossl.models.shapes import Kernel, Maps


def gains_from_folding(x: Maps, kernel: Kernel, stride: int) -> bool:
    """Only where it was timed: alone on an H100, this layer and its gradients took 29% less."""
    is_narrow = kernel.shape == (3, 3, 32, 32) and stride == 1 and x.shape[2] % 2 == 0
    return is_narrow and x.dtype == jnp.bfloat16 and runtime.compute_capability() == 9.0


def fold_columns(x: Maps, kernel: Kernel) -> tuple[Maps, Kernel]:
    """With twice the channels and half the width. Their convolution reshapes to the original's."""
    count, height, width, channels = x.shape
    # Three pairs are six columns. The left output reads columns 1 to 3, and the right one 2 to 4.
    both = [jnp.pad(kernel, [(0, 0), (first, 3 - first), (0, 0), (0, 0)]) for first in (1, 2)]
    folded = jnp.concatenate(both, axis=-1).reshape(3, 3, 2 * channels, -1)
    return x.reshape(count, height, width // 2, 2 * channels), folded
