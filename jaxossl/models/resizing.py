"""Brings images to a model's format inside a JAX program, so that gradients reach their pixels."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxossl.data import ImageFormat

LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # Pillow's weights for grey


def can_resize(shape: tuple[int, ...], format: ImageFormat | None) -> bool:
    """Whether `shape` ends in square grey or RGB images, which `format` neither crops nor pads."""
    is_square = len(shape) >= 3 and shape[-3] == shape[-2] and shape[-1] in (1, 3)
    return is_square and format is not None and format.crop is None


def resized(
    images: Float[Array, "*batch side side channels"], format: ImageFormat
) -> Float[Array, "*batch size size new_channels"]:
    """What decoding does to images in [0, 1], but for its rounding."""
    leading = images.shape[:-3]
    if images.shape[-1] > format.channels:
        images = jnp.matmul(images, LUMA, precision="highest")
    if images.shape[-2] != format.size:
        shape = (*leading, format.size, format.size, images.shape[-1])
        images = jax.image.resize(images, shape, "cubic").clip(0, 1)
    return jnp.broadcast_to(images, (*leading, *format.shape))
