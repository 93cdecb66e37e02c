"""Brings images to a model's format inside a JAX program, so that gradients reach their pixels."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxossl.data import ImageFormat

LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # Pillow's weights for grey


def resized(
    images: Float[Array, "*batch height width channels"], format: ImageFormat
) -> Float[Array, "*batch size size new_channels"]:
    """What decoding does to grey or RGB images in [0, 1], but for its rounding."""
    if images.shape[-1] == 3 and format.channels == 1:
        images = jnp.matmul(images, LUMA, precision="highest")
    leading, sides = images.shape[:-3], np.array(images.shape[-3:-1])
    if (sides != format.size).any():
        scaled = np.full(2, format.size)
        if format.crop is not None:
            scaled = round(format.size / format.crop) * sides // sides.min()
        shape = (*leading, format.size, format.size, images.shape[-1])
        scale, shift = jnp.asarray(scaled / sides), -jnp.asarray((scaled - format.size) // 2, float)
        axes = len(leading), len(leading) + 1
        images = jax.image.scale_and_translate(images, shape, axes, scale, shift, "cubic")
        images = images.clip(0, 1)
    return jnp.broadcast_to(images, (*leading, *format.shape))
