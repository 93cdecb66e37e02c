"""RandAugment's 14 operations on uint8 batches, in Pillow's arithmetic.

The four blends truncate, as Pillow does up to version 13.0. Pillow 13.1 rounds them, and so is
1 higher on about half of the values.

An operation with a strength takes one value per image. Identity needs no function, and `warp`
is five operations: Rotate, ShearX, ShearY, TranslateX and TranslateY.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxossl.augment.base import PerImage, Pixels, each, look_up_or_black


def autocontrast(pixels: Pixels) -> Pixels:
    """Stretch each channel to 0..255. Pillow is 1 lower on some exact divisions."""
    values = pixels.astype(jnp.float32)
    low, high = values.min((1, 2), keepdims=True), values.max((1, 2), keepdims=True)
    stretched = _quotient(255 * (values - low), high - low)
    return jnp.where(high > low, stretched, values).astype(jnp.uint8)


def equalize(pixels: Pixels) -> Pixels:
    """Flatten each channel's histogram. Like Pillow's, it does nothing below 256 pixels."""
    count, side, _, channels = pixels.shape
    planes = jnp.arange(count * channels, dtype=jnp.uint32).reshape(count, 1, 1, channels)
    bins = 256 * planes + pixels
    empty = jnp.zeros(planes.size * 256, jnp.int32)
    histogram = empty.at[bins].add(1, mode="promise_in_bounds").reshape(-1, 256)
    below = histogram.cumsum(axis=1) - histogram
    step = jnp.where(below < side * side, below, 0).max(axis=1, keepdims=True) // 255
    table = jnp.where(step > 0, _quotient(step // 2 + below, step), jnp.arange(256))
    return jnp.minimum(table, 255).astype(jnp.uint8).ravel().at[bins].get(mode="promise_in_bounds")


def brightness(pixels: Pixels, factor: PerImage) -> Pixels:
    """Black at 0, unchanged at 1."""
    return _blend(jnp.zeros(()), pixels, factor)


def colour(pixels: Pixels, factor: PerImage) -> Pixels:
    """Greyscale at 0, unchanged at 1."""
    return _blend(grey(pixels), pixels, factor)


def contrast(pixels: Pixels, factor: PerImage) -> Pixels:
    """The image's mean grey at 0, unchanged at 1."""
    area = pixels.shape[1] * pixels.shape[2]
    mean = (grey(pixels).sum((1, 2), keepdims=True) + area // 2) // area
    return _blend(mean, pixels, factor)


def sharpness(pixels: Pixels, factor: PerImage) -> Pixels:
    """Smoothed, but for the outermost pixels, at 0; unchanged at 1."""
    values = pixels.astype(jnp.int32)
    rows = values[:, :-2] + values[:, 1:-1] + values[:, 2:]
    total = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:] + 4 * values[:, 1:-1, 1:-1]
    return _blend(values.at[:, 1:-1, 1:-1].set((total + 6) // 13), pixels, factor)


def posterize(pixels: Pixels, bits: PerImage) -> Pixels:
    """Keep the highest `bits` bits."""
    dropped = each(8 - bits).astype(jnp.uint8)
    return pixels >> dropped << dropped


def solarize(pixels: Pixels, threshold: PerImage) -> Pixels:
    """Invert the values from `threshold` up."""
    return jnp.where(pixels < each(threshold), pixels, 255 - pixels)


def warp(
    pixels: Pixels,
    degrees: PerImage | float = 0.0,
    shear_x: PerImage | float = 0.0,
    shear_y: PerImage | float = 0.0,
    translate_x: PerImage | float = 0.0,
    translate_y: PerImage | float = 0.0,
) -> Pixels:
    """The five geometric operations as one gather: nearest pixel, black fill.

    Rotation is anticlockwise about the centre, shears are about the top-left corner, and
    translations move the content left or up by that many pixels.
    """
    count, side = pixels.shape[:2]
    angle = jnp.broadcast_to(jnp.radians(degrees), count)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    x = jnp.arange(side)
    y = x[:, None]

    def source(per_x: PerImage, per_y: PerImage, start: PerImage) -> Array:
        # Pillow steps through the source in 16.16 fixed point; floats would pick other pixels.
        per_x, per_y, start = (
            jnp.floor(65536 * real + 0.5).astype(jnp.int32)[:, None, None]
            for real in (per_x, per_y, start + per_x / 2 + per_y / 2)
        )
        return (start + per_x * x + per_y * y) >> 16

    rows = source(sin + shear_y, cos, side / 2 * (1 - sin - cos) + translate_y)
    columns = source(cos, shear_x - sin, side / 2 * (1 - cos + sin) + translate_x)
    return look_up_or_black(pixels, rows, columns)


def grey(pixels: Pixels) -> Int[Array, "batch side side 1"]:
    """Pillow's conversion to greyscale."""
    values = pixels.astype(jnp.int32)
    if pixels.shape[-1] == 1:
        return values
    red, green, blue = jnp.split(values, 3, axis=-1)
    return (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16


def _blend(origin: Array, pixels: Pixels, factor: PerImage) -> Pixels:
    origin = origin.astype(jnp.float32)
    return jnp.clip(origin + each(factor) * (pixels - origin), 0, 255).astype(jnp.uint8)


def _quotient(dividend: Array, divisor: Array) -> Array:
    """A float that truncates to `dividend // divisor`, as integer division is slow.

    The added half keeps a rounding error from crossing a whole number.
    """
    return (dividend + 0.5) / jnp.maximum(divisor, 1)
