"""The strong view: a weak view, then RandAugment, then cutout."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxossl.augment import operations
from jaxossl.augment.base import Images, PerImage, Pixels, between, draw
from jaxossl.augment.geometry import WEAK_SHIFT, weak_by
from jaxossl.errors import unknown_name


class Levels(NamedTuple):
    """Strengths in the units of each kind of operation; each has the shape of the draws."""

    factor: Array
    bits: Array
    threshold: Array
    degrees: Array
    shear: Array
    shift: Array


def stepped_levels(uniform: Array, side: int) -> Levels:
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


def uniform_levels(uniform: Array, side: int) -> Levels:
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
    levels: Callable[[Array, int], Levels]
    square: Callable[[PerImage, int], PerImage]
    fill: tuple[int, int, int] = (127, 127, 127)


POLICIES = {
    "fixmatch": Policy(2, 0.5, stepped_levels, lambda u, side: jnp.full_like(u, side / 2)),
    "usb": Policy(3, 1.0, uniform_levels, lambda u, side: side / 2 * u, (125, 123, 114)),
    # `paint_square` paints ⌊size⌋ + 1 pixels, so taking off a half rounds to the nearest.
    "sieve": Policy(2, 1.0, uniform_levels, lambda u, side: side / 2 * jnp.sqrt(u) - 0.5),
}

OPERATION_COUNT = 14


def strong(
    key: PRNGKeyArray,
    images: Images,
    *,
    mirror: bool,
    policy: str = "fixmatch",
    shift: float = WEAK_SHIFT,
    padding: str = "reflect",
) -> Images:
    """A weak view, then RandAugment, then cutout, all on values rounded to 8 bits.

    Args:
        policy: "fixmatch", "usb" or "sieve".
        shift: As in `weak`.
        padding: As in `weak`.
    """
    if policy not in POLICIES:
        raise unknown_name("augmentation policy", policy, POLICIES)
    rules = POLICIES[policy]
    count, side, _, channels = images.shape
    per_operation, slots = slot_counts(count, rules.chance)
    draws = draw(key, 6 + 2 * rules.layers, slots)

    pixels = jnp.clip(255 * images + 0.5, 0, 255).astype(jnp.uint8)
    pixels = weak_by(draws[:3, :count], pixels, mirror, shift, padding)
    for sort_keys, strengths in draws[6:].reshape(rules.layers, 2, slots):
        levels = rules.levels(strengths.reshape(-1, per_operation), side)
        pixels = apply_operations(pixels, sort_keys, levels)

    fill = jnp.array(rules.fill, jnp.uint8)
    fill = fill if channels == 3 else operations.grey(fill).astype(jnp.uint8)
    size = rules.square(draws[5, :count], side)
    return paint_square(pixels, side * draws[3:5, :count], size, fill) / jnp.float32(255)


def slot_counts(count: int, chance: float) -> tuple[int, int]:
    """The slots that each operation gets, and the total, which is at least `count`.

    Where `chance` is under 1, the slots that no operation gets leave their images unchanged.
    """
    slices = round(OPERATION_COUNT / chance)
    per_operation = math.ceil(count / slices)
    return per_operation, slices * per_operation


def apply_operations(pixels: Pixels, sort_keys: Float[Array, " slots"], levels: Levels) -> Pixels:
    """Apply one random operation to each image, without computing the other 13 for it.

    The images are shuffled into slots by `sort_keys`, and each operation runs on an equal slice of
    the slots. Spare slots hold a copy that is thrown away, so the odds are even at any batch size.
    `levels` has a row of strengths for each operation that needs one.
    """
    count, per_operation = len(pixels), levels.factor.shape[1]
    order = jnp.argsort(sort_keys)
    shuffled = pixels[jnp.minimum(order, count - 1)]
    # The slices: eight colour operations, the five geometric ones together, and the identity.
    ends = [per_operation * end for end in (*range(1, 9), 13)]
    *parts, moved, untouched = jnp.split(shuffled, ends)
    geometric = (levels.degrees[6], *levels.shear[7:9], *levels.shift[9:11])
    # Each fifth of the moved images gets one geometric operation, and zero for the other four.
    amounts = (jnp.eye(5)[:, :, None] * jnp.stack(geometric)).reshape(5, -1)
    done = [
        operations.autocontrast(parts[0]),
        operations.equalize(parts[1]),
        operations.brightness(parts[2], levels.factor[0]),
        operations.colour(parts[3], levels.factor[1]),
        operations.contrast(parts[4], levels.factor[2]),
        operations.sharpness(parts[5], levels.factor[3]),
        operations.posterize(parts[6], levels.bits[4]),
        operations.solarize(parts[7], levels.threshold[5]),
        operations.warp(moved, *amounts),
        untouched,
    ]
    return jnp.concatenate(done)[jnp.argsort(order)[:count]]


def cutout(key: PRNGKeyArray, images: Images, *, mirror: bool, size: float = 0.5) -> Images:
    """Paint a grey square, `size` of the side wide, at a random place."""
    count, side = images.shape[:2]
    return paint_square(images, side * draw(key, 2, count), jnp.full(count, size * side), 127 / 255)


def paint_square(
    images: Array, centre: Float[Array, "2 batch"], size: PerImage, fill: Array | float
) -> Array:
    """Cutout as Pillow draws it: both ends included, sliding inwards at the top and left."""
    first = jnp.floor(jnp.maximum(centre - size / 2, 0))[..., None]
    positions = jnp.arange(images.shape[1])
    rows, columns = (positions >= first) & (positions <= first + size[:, None])
    return jnp.where(rows[:, :, None, None] & columns[:, None, :, None], fill, images)
