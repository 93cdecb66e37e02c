"""What a view is, and the helpers that all views share."""

from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped, UInt8

Images = Float[Array, "batch side side channels"]
Pixels = UInt8[Array, "batch side side channels"]
PerImage = Shaped[Array, " batch"]


class View(Protocol):
    """A pure function from a batch in [0, 1] to a random variant of it.

    `mirror` is a static fact about the data: where it is False (digits, text), no view flips.
    """

    def __call__(self, key: PRNGKeyArray, images: Images, /, *, mirror: bool) -> Images: ...


def plain(key: PRNGKeyArray, images: Images, *, mirror: bool) -> Images:
    """The images as they are."""
    return images


def draw(key: PRNGKeyArray, rows: int, count: int) -> Float[Array, "rows count"]:
    """Uniform numbers in [0, 1). A view calls this once, as each call adds compile time."""
    return jax.random.uniform(key, (rows, count), jnp.float32)


def between(uniform: Array, low: float, high: float) -> Array:
    """Stretch draws from [0, 1) to [low, high)."""
    return low + (high - low) * uniform


def each(values: PerImage) -> Shaped[Array, "batch 1 1 1"]:
    """Shape one value per image so that it broadcasts against the batch."""
    return values[:, None, None, None]


def look_up(
    images: Shaped[Array, "batch side side channels"],
    rows: Int[Array, "batch #side #side"],
    columns: Int[Array, "batch #side #side"],
) -> Shaped[Array, "batch side side channels"]:
    """Gather each image's pixels at its own rows and columns, clamped to the edge."""
    count, side, _, channels = images.shape
    indices = jnp.clip(rows, 0, side - 1) * side + jnp.clip(columns, 0, side - 1)
    flat = images.reshape(count, side * side, channels)
    take = jax.vmap(lambda image, at: image.at[at].get(mode="promise_in_bounds"))
    return take(flat, indices.astype(jnp.uint32))


def look_up_or_black(
    images: Shaped[Array, "batch side side channels"],
    rows: Int[Array, "batch #side #side"],
    columns: Int[Array, "batch #side #side"],
) -> Shaped[Array, "batch side side channels"]:
    """As `look_up`, but black outside the image."""
    inside = (jnp.minimum(rows, columns) >= 0) & (jnp.maximum(rows, columns) < images.shape[1])
    return jnp.where(inside[..., None], look_up(images, rows, columns), 0)
