"""Views that change colours: colour jitter, PAF's perturbation, SimCLR's view and noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxossl.augment.base import Images, PerImage, between, draw, each
from jaxossl.augment.geometry import flip_by, resized_crop_by


class Strengths(NamedTuple):
    """How far colour jitter goes.

    Brightness, contrast and saturation are scaled by a factor within 1 ± their strength. The hue
    moves by up to `hue` of the colour circle, either way.
    """

    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.4
    hue: float = 0.1


LUMA = (0.299, 0.587, 0.114)
SIMCLR_COLOURS = Strengths()
WAD_COLOURS = Strengths(hue=0.071)
SLIGHT_COLOURS = Strengths(0.1, 0.1, 0.1, 0.02)


def colour_jitter(
    key: PRNGKeyArray, images: Images, *, mirror: bool, colours: Strengths = SIMCLR_COLOURS
) -> Images:
    """Change brightness, contrast, saturation and hue at random, in that order."""
    return adjust_colours(images, _changes(draw(key, 4, len(images)), colours))


def jitter(
    key: PRNGKeyArray,
    images: Images,
    *,
    mirror: bool,
    colours: Strengths = SLIGHT_COLOURS,
    fade: float = 0.04,
) -> Images:
    """PAF's perturbation: a flip and slight colour jitter.

    Args:
        fade: Black and white each move inwards by up to this much. Without it, clipping would
            often undo the jitter of a black-and-white image, which would then look stable.
    """
    draws = draw(key, 7, len(images))
    images = adjust_colours(flip_by(draws[0], images, mirror), _changes(draws[1:5], colours))
    black, white = each(fade * draws[5]), each(1 - fade * draws[6])
    return black + (white - black) * images


def contrastive(
    key: PRNGKeyArray,
    images: Images,
    *,
    mirror: bool,
    area: tuple[float, float] = (0.08, 1.0),
    colours: Strengths = SIMCLR_COLOURS,
    flip: bool = True,
) -> Images:
    """SimCLR's view: resized crop, flip, colour jitter (4 times in 5), greyscale (1 in 5).

    Args:
        area: The least and the greatest share of the image that the crop keeps.
        flip: False where the caller has already flipped, as CSI does before it rotates.
    """
    draws = draw(key, 11, len(images))
    images = resized_crop_by(draws[:5], images, mirror and flip, area)
    changes = _changes(draws[5:9], colours) * (draws[9] < 0.8)
    saturation = jnp.where(draws[10] < 0.2, -1, changes[2])
    return adjust_colours(images, changes.at[2].set(saturation))


def gaussian_noise(key: PRNGKeyArray, images: Images, *, mirror: bool, std: float = 0.15) -> Images:
    """Add noise to every value. It is not clipped, as the papers add it to whitened images."""
    return images + std * jax.random.normal(key, images.shape, images.dtype)


def adjust_colours(images: Images, changes: Float[Array, "4 batch"]) -> Images:
    """Scale brightness, contrast and saturation by 1 + their change, then shift the hue."""
    brightness, contrast, saturation, hue = changes
    images = _move_from(0.0, images, brightness)
    images = _move_from(each(_mean_grey(images)), images, contrast)
    if images.shape[-1] == 1:
        return images
    red, green, blue = jnp.split(images, 3, axis=-1)
    grey = LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
    return _shift_hue(_move_from(grey, images, saturation), hue)


def _changes(draws: Float[Array, "4 batch"], colours: Strengths) -> Float[Array, "4 batch"]:
    return between(draws, -1, 1) * jnp.asarray(colours)[:, None]


def _move_from(origin: Array | float, images: Images, change: PerImage) -> Images:
    return jnp.clip(images + each(change) * (images - origin), 0, 1)


def _mean_grey(images: Images) -> PerImage:
    count, side, _, channels = images.shape
    weights = jnp.tile(jnp.array(LUMA if channels == 3 else (1.0,)), side * side)
    # On a CPU this product is several times faster than a mean over interleaved channels.
    return images.reshape(count, -1) @ weights / side**2


def _shift_hue(images: Images, shift: PerImage) -> Images:
    """`shift` is a share of the colour circle."""
    red, green, blue = jnp.split(images, 3, axis=-1)
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    sixths = jnp.where(
        value == red,
        green - blue,
        jnp.where(value == green, 2 * chroma + blue - red, 4 * chroma + red - green),
    ) / jnp.maximum(chroma, 1e-12)
    # A channel is at its maximum within 60° of its own hue, and at its minimum beyond 120°.
    away = sixths + 6 * each(shift) - jnp.array([0.0, 2.0, 4.0])
    away = abs(away - 6 * jnp.floor(away / 6 + 0.5))
    return value - chroma * jnp.clip(away - 1, 0, 1)
