"""Views that move pixels: flips, shifts, small affine maps, resized crops and rotations."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxossl.augment.base import (
    Images,
    PerImage,
    between,
    draw,
    each,
    look_up,
    look_up_or_black,
)
from jaxossl.errors import unknown_name

WEAK_SHIFT = 1 / 8


def flip(key: PRNGKeyArray, images: Images, *, mirror: bool) -> Images:
    """Flip each image left to right with probability 1/2."""
    return flip_by(draw(key, 1, len(images))[0], images, mirror)


def flip_by(coin: PerImage, images: Images, mirror: bool) -> Images:
    """`flip`, given one uniform draw per image."""
    return jnp.where(each(coin < 0.5), images[:, :, ::-1], images) if mirror else images


def weak(
    key: PRNGKeyArray,
    images: Images,
    *,
    mirror: bool,
    shift: float = WEAK_SHIFT,
    padding: str = "reflect",
) -> Images:
    """Flip, then shift by whole pixels. No value changes, so whitened images may pass too.

    Args:
        shift: The largest shift as a share of the side; at least one pixel.
        padding: What moves in at the edge, "reflect" or "zero".
    """
    return weak_by(draw(key, 3, len(images)), images, mirror, shift, padding)


def weak_by(
    draws: Float[Array, "3 batch"], images: Array, mirror: bool, shift: float, padding: str
) -> Array:
    """`weak`, given three uniform draws per image."""
    side = images.shape[1]
    last = side - 1
    reach = min(max(1, round(shift * side)), last)
    offsets = (draws[:2] * (2 * reach + 1)).astype(jnp.int32) - reach
    rows, columns = offsets[:, :, None] + jnp.arange(side)
    if mirror:
        columns = jnp.where(draws[2, :, None] < 0.5, last - columns, columns)
    rows, columns = rows[:, :, None], columns[:, None, :]
    if padding == "zero":
        return look_up_or_black(images, rows, columns)
    if padding == "reflect":
        return look_up(images, last - abs(last - abs(rows)), last - abs(last - abs(columns)))
    raise unknown_name("padding", padding, ["reflect", "zero"])


def affine(key: PRNGKeyArray, images: Images, *, mirror: bool, strength: float = 1.0) -> Images:
    """Flip, then rotate, zoom, shear and shift a little: bilinear, with the edge repeated.

    Args:
        strength: Scales every range. At 1: 12 degrees, a zoom of 1.12 either way, a shear of
            0.12 and a shift of 8% of the side.
    """
    side = images.shape[1]
    draws = draw(key, 6, len(images))
    angle, zoom, shear, down, right = between(draws[:5], -strength, strength)
    angle, scale, shear = math.radians(12) * angle, 1.12**zoom, 0.12 * shear
    cos, sin = scale * jnp.cos(angle), scale * jnp.sin(angle)
    sign = jnp.where(draws[5] < 0.5, -1, 1) if mirror else 1
    centre = (side - 1) / 2
    maps = jnp.array(
        [
            [cos + shear * sin, sign * sin, centre + 0.08 * side * down],
            [shear * cos - sin, sign * cos, centre + 0.08 * side * right],
        ]
    )
    grid = np.stack([*(np.indices((side, side)) - centre), np.ones((side, side))], dtype="float32")
    # XLA computes a matrix product once. Elementwise coordinates would be recomputed for each of
    # the four neighbours of a pixel, and could be rounded differently each time.
    rows, columns = jnp.einsum("akn,kyx->anyx", maps, grid, precision="highest")
    return bilinear(images, rows, columns)


def bilinear(
    images: Images, rows: Float[Array, "batch side side"], columns: Float[Array, "batch side side"]
) -> Images:
    """Sample each image between its pixels, with the edge repeated."""
    top, left = jnp.floor(rows).astype(jnp.int32), jnp.floor(columns).astype(jnp.int32)

    def along(row: Array) -> Images:
        start, end = look_up(images, row, left), look_up(images, row, left + 1)
        return start + (columns - left)[..., None] * (end - start)

    upper, lower = along(top), along(top + 1)
    return upper + (rows - top)[..., None] * (lower - upper)


def resized_crop_by(
    draws: Float[Array, "5 batch"], images: Images, mirror: bool, area: tuple[float, float]
) -> Images:
    """Flip, and stretch a random box of aspect 3/4 to 4/3 over the whole image."""
    side = images.shape[1]
    share = between(draws[0], *area)
    # A large box fits only if it is nearly square, so narrow the aspect instead of redrawing.
    aspect = jnp.minimum(4 / 3, 1 / share) ** between(draws[1], -1, 1)
    extent = jnp.sqrt(jnp.stack([share / aspect, share * aspect]))[..., None]
    start = draws[2:4, :, None] * (1 - extent) * side
    positions = jnp.clip(start + extent * (jnp.arange(side) + 0.5) - 0.5, 0, side - 1)
    rows, columns = jnp.maximum(0, 1 - abs(positions[..., None] - jnp.arange(side)))
    if mirror:
        columns = jnp.where(draws[4, :, None, None] < 0.5, columns[:, ::-1], columns)
    # These are matrix products, as on a CPU XLA would repeat a gather in each later colour step.
    images = jnp.einsum("nyh,nhwc->nywc", rows, images)
    return jnp.einsum("nxw,nywc->nyxc", columns, images)


def rotate(images: Images, quarter_turns: Int[Array, " batch"]) -> Images:
    """Rotate each image anticlockwise by its own multiple of 90°."""
    last = images.shape[1] - 1
    quarters = jnp.asarray(quarter_turns)[:, None, None]
    y, x = jnp.indices(images.shape[1:3])
    y, x = jnp.where(quarters & 1, x, y), jnp.where(quarters & 1, last - y, x)
    y, x = jnp.where(quarters & 2, last - y, y), jnp.where(quarters & 2, last - x, x)
    # This is one gather. Choosing among four rotated copies would make XLA compute the view that
    # comes before it four times.
    return look_up(images, y, x)


def random_rotations(key: PRNGKeyArray, images: Images) -> tuple[Images, Int[Array, " batch"]]:
    """Each image rotated by a random multiple of 90°, and that multiple as a label from 0 to 3."""
    labels = jax.random.randint(key, (len(images),), 0, 4)
    return rotate(images, labels), labels


def all_rotations(images: Images) -> tuple[Images, Int[Array, " rotated"]]:
    """The batch at 0°, 90°, 180° and 270°, in that order, and each row's label from 0 to 3."""
    rotated = jnp.concatenate([jnp.rot90(images, quarters, (1, 2)) for quarters in range(4)])
    return rotated, jnp.arange(len(rotated)) // len(images)
