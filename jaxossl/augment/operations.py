"""RandAugment's 14 operations on uint8 batches, in Pillow's arithmetic.

An operation with a strength takes one value an image. The geometric ones take the nearest
pixel and fill with black.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxossl.augment.base import PerImage, Pixels, computed_once, each, look_up_or_black


def identity(pixels: Pixels) -> Pixels:
    """The images as they are."""
    return pixels


def autocontrast(pixels: Pixels) -> Pixels:
    """Stretch each channel to 0..255. Pillow is 1 lower on some exact divisions."""
    values = pixels.astype(jnp.float32)
    low, high = values.min((1, 2), keepdims=True), values.max((1, 2), keepdims=True)
    # The half keeps an exact quotient clear of the rounding error of a float division.
    stretched = (255 * (values - low) + 0.5) / jnp.maximum(high - low, 1)
    return jnp.where(high > low, stretched, values).astype(jnp.uint8)


def equalize(pixels: Pixels) -> Pixels:
    """Flatten each channel's histogram. Like Pillow's, it does nothing below 256 pixels."""
    count, side, _, channels = pixels.shape
    bins = 256 * jnp.arange(count * channels).reshape(count, 1, 1, channels) + pixels
    histogram = jnp.bincount(bins.ravel(), length=count * channels * 256).reshape(-1, 256)
    below = histogram.cumsum(axis=1) - histogram
    step = jnp.where(below < side * side, below, 0).max(axis=1, keepdims=True) // 255
    table = jnp.where(step > 0, (step // 2 + below) // jnp.maximum(step, 1), jnp.arange(256))
    return computed_once(jnp.minimum(table, 255).astype(jnp.uint8)).ravel()[bins]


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
    return _blend(computed_once(mean), pixels, factor)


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


def rotate(pixels: Pixels, degrees: PerImage) -> Pixels:
    """Anticlockwise about the centre."""
    cos, sin = jnp.cos(jnp.radians(degrees)), jnp.sin(jnp.radians(degrees))
    half = pixels.shape[1] / 2
    return _warp(pixels, cos, -sin, half * (1 - cos + sin), sin, cos, half * (1 - sin - cos))


def shear_x(pixels: Pixels, shear: PerImage) -> Pixels:
    """Slide rows, about the top-left corner."""
    return _warp(pixels, 1, shear, 0, 0, 1, 0)


def shear_y(pixels: Pixels, shear: PerImage) -> Pixels:
    """Slide columns, about the top-left corner."""
    return _warp(pixels, 1, 0, 0, shear, 1, 0)


def translate_x(pixels: Pixels, shift: PerImage) -> Pixels:
    """Move the content left by `shift` pixels."""
    return _warp(pixels, 1, 0, shift, 0, 1, 0)


def translate_y(pixels: Pixels, shift: PerImage) -> Pixels:
    """Move the content up by `shift` pixels."""
    return _warp(pixels, 1, 0, 0, 0, 1, shift)


def grey(pixels: Pixels) -> Int[Array, "batch side side 1"]:
    """Pillow's conversion to greyscale."""
    values = pixels.astype(jnp.int32)
    if pixels.shape[-1] == 1:
        return values
    red, green, blue = jnp.split(values, 3, axis=-1)
    return (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16


def _blend(anchor: Array, pixels: Pixels, factor: PerImage) -> Pixels:
    anchor = anchor.astype(jnp.float32)
    return jnp.clip(anchor + each(factor) * (pixels - anchor), 0, 255).astype(jnp.uint8)


def _warp(pixels: Pixels, *coefficients: PerImage | float) -> Pixels:
    a, b, c, d, e, f = jnp.broadcast_arrays(*coefficients)
    # Pillow steps through the source in 16.16 fixed point; floats would pick other pixels.
    real = jnp.stack([a, b, c + a / 2 + b / 2, d, e, f + d / 2 + e / 2])
    a, b, c, d, e, f = computed_once(jnp.floor(65536 * real + 0.5).astype(jnp.int32))[
        ..., None, None
    ]
    x = jnp.arange(pixels.shape[1])
    y = x[:, None]
    return look_up_or_black(pixels, (d * x + e * y + f) >> 16, (a * x + b * y + c) >> 16)
