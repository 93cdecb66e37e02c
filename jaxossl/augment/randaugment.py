"""The strong view: a weak view, then RandAugment, then cutout."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxossl.augment import operations
from jaxossl.augment.base import Images, PerImage, Pixels, between, computed_once, draw
from jaxossl.augment.geometry import WEAK_SHIFT, weak_by
from jaxossl.errors import unknown_name


class Levels(NamedTuple):
    """Each image's strength, in the units of each kind of operation."""

    factor: PerImage
    bits: PerImage
    threshold: PerImage
    degrees: PerImage
    shear: PerImage
    shift: PerImage


def stepped_levels(uniform: PerImage, side: int) -> Levels:
    """A whole level from 1 to 9, and a sign."""
    choice = (18 * uniform).astype(jnp.int32)
    level, sign = 1 + (choice >> 1), 1 - 2 * (choice & 1)
    return Levels(
        factor=0.05 + 0.09 * level,
        bits=4 + 4 * level // 10,
        threshold=256 - 256 * level // 10,
        degrees=3.0 * sign * level,
        shear=0.03 * sign * level,
        shift=sign * (3 * level * side // 100),
    )


def uniform_levels(uniform: PerImage, side: int) -> Levels:
    """Any strength in each operation's range."""
    return Levels(
        factor=between(uniform, 0.05, 0.95),
        bits=4 + (4 * uniform).astype(jnp.int32),
        threshold=256 * uniform,
        degrees=between(uniform, -30, 30),
        shear=between(uniform, -0.3, 0.3),
        shift=between(uniform, -0.3, 0.3) * side,
    )


class Policy(NamedTuple):
    """How many operations, how often, how strong, and the cutout's size and colour."""

    layers: int
    chance: float
    levels: Callable[[PerImage, int], Levels]
    square: Callable[[PerImage, int], PerImage]
    fill: tuple[int, int, int] = (127, 127, 127)


POLICIES = {
    "fixmatch": Policy(2, 0.5, stepped_levels, lambda u, side: jnp.full_like(u, side / 2)),
    "usb": Policy(3, 1.0, uniform_levels, lambda u, side: side / 2 * u, (125, 123, 114)),
    "sieve": Policy(2, 1.0, uniform_levels, lambda u, side: side / 2 * jnp.sqrt(u) - 0.5),
}

OPERATIONS: tuple[tuple[Callable[..., Pixels], str | None], ...] = (
    (operations.identity, None),
    (operations.autocontrast, None),
    (operations.equalize, None),
    (operations.brightness, "factor"),
    (operations.colour, "factor"),
    (operations.contrast, "factor"),
    (operations.sharpness, "factor"),
    (operations.posterize, "bits"),
    (operations.solarize, "threshold"),
    (operations.rotate, "degrees"),
    (operations.shear_x, "shear"),
    (operations.shear_y, "shear"),
    (operations.translate_x, "shift"),
    (operations.translate_y, "shift"),
)


def strong(
    key: PRNGKeyArray,
    images: Images,
    *,
    mirror: bool,
    policy: str = "fixmatch",
    shift: float = WEAK_SHIFT,
    padding: str = "reflect",
) -> Images:
    """A weak view, then RandAugment, then cutout."""
    if policy not in POLICIES:
        raise unknown_name("augmentation policy", policy, POLICIES)
    rules = POLICIES[policy]
    count, side = images.shape[:2]
    share = math.ceil(count * rules.chance / 14)
    seats = round(14 * share / rules.chance)
    draws = draw(key, 6 + 2 * rules.layers, seats)
    pixels = (255 * images + 0.5).astype(jnp.uint8)
    pixels = weak_by(draws[:3, :count], pixels, mirror, shift, padding)
    for layer in range(rules.layers):
        order = jnp.argsort(draws[6 + 2 * layer])
        levels = rules.levels(draws[7 + 2 * layer], side)
        seated = computed_once(computed_once(pixels)[jnp.minimum(order, count - 1)])
        parts = []
        for index, (operation, unit) in enumerate(OPERATIONS):
            part = slice(index * share, (index + 1) * share)
            level = [getattr(levels, unit)[part]] if unit else []
            parts.append(operation(seated[part], *level))
        done = computed_once(jnp.concatenate([*parts, seated[14 * share :]]))
        pixels = done[jnp.argsort(order)[:count]]
    fill = jnp.array(rules.fill, jnp.uint8)
    fill = fill if images.shape[-1] == 3 else operations.grey(fill).astype(jnp.uint8)
    size = rules.square(draws[5, :count], side)
    return paint_square(pixels, side * draws[3:5, :count], size, fill) / jnp.float32(255)


def cutout(key: PRNGKeyArray, images: Images, *, mirror: bool, size: float = 0.5) -> Images:
    """Paint a grey square, `size` of the side wide, at a random place."""
    count, side = images.shape[:2]
    return paint_square(images, side * draw(key, 2, count), jnp.full(count, size * side), 127 / 255)


def paint_square(
    images: Array, centre: Float[Array, "2 batch"], size: PerImage, fill: Array | float
) -> Array:
    """Cutout as Pillow draws it: both ends included, sliding inwards at the top and left."""
    first = jnp.floor(jnp.maximum(centre - size / 2, 0))[..., None]
    places = jnp.arange(images.shape[1])
    rows, columns = (places >= first) & (places <= first + size[:, None])
    return jnp.where(rows[:, :, None, None] & columns[:, None, :, None], fill, images)
