"""Jacobians of many images, a few at a time, so that memory does not grow with their number."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxossl.errors import InputError
from jaxossl.theory.jacobians import Function, value_and_rows

Summarize = Callable[[Array, Array, Array], dict[str, Array]]

# Pixels in one call, counted once a backward pass. A CPU is fastest while they fit its cache.
CPU_PIXELS = 24 * 32 * 32
ACCELERATOR_PIXELS = 2048 * 32 * 32
MIN_PASSES = 8  # fewer would repeat the forward pass too often


def plan(image_shape: tuple[int, ...], classes: int) -> tuple[int, int]:
    """How many images, and how many rows of their Jacobians, one call computes."""
    budget = CPU_PIXELS if jax.default_backend() == "cpu" else ACCELERATOR_PIXELS
    passes = max(budget // math.prod(image_shape[:-1]), MIN_PASSES)
    calls = math.ceil(classes / passes)
    return max(passes // classes, 1), math.ceil(classes / calls)


def summarize_jacobians(
    logits: Function, images: np.ndarray, summarize: Summarize, chunk_size: int | None = None
) -> dict[str, np.ndarray]:
    """The columns that `summarize(x, logits(x), flattened Jacobians)` gives, for all the images.

    `images` are uint8, or floats in [0, 1]. They are read one slice at a time, so a memory map
    will do. Every chunk has the same shape, so nothing compiles twice.
    """
    if len(images.shape) != 4 or len(images) == 0:
        raise InputError(
            f"images have shape {images.shape}. Pass one image or more, as an array of shape "
            "(images, height, width, channels)."
        )
    one_image = jax.ShapeDtypeStruct((1, *images.shape[1:]), jnp.float32)
    classes = jax.eval_shape(logits, one_image).shape[-1]
    planned_size, block = plan(images.shape[1:], classes)
    size = min(chunk_size or planned_size, len(images))
    directions = np.eye(math.ceil(classes / block) * block, classes).reshape(-1, block, classes)
    rows_of = jax.jit(partial(value_and_rows, logits))

    @jax.jit
    def columns_of(x: Array, outputs: Array, blocks: tuple[Array, ...]) -> dict[str, Array]:
        return summarize(x, outputs, jnp.concatenate(blocks, axis=1)[:, :classes])

    table: dict[str, np.ndarray] = {}
    for start in range(0, len(images), size):
        start = min(start, len(images) - size)  # the last chunk overlaps the one before it
        x = np.asarray(images[start : start + size])
        x = x / np.float32(255) if x.dtype == np.uint8 else x.astype(np.float32)
        outputs, blocks = zip(*(rows_of(x, part) for part in directions), strict=True)
        for name, values in columns_of(x, outputs[0], blocks).items():
            if name not in table:
                table[name] = np.empty(len(images), values.dtype)
            table[name][start : start + size] = values
    return table
