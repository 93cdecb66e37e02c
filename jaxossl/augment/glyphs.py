"""A contrastive view for digits and letters, which varies the handwriting."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxossl.augment.base import Images, between, draw, each
from jaxossl.augment.colour import contrastive
from jaxossl.augment.geometry import affine, bilinear

KNOTS = 4  # control points of the bend, along each side


def redraw(key: PRNGKeyArray, images: Images, *, mirror: bool) -> Images:
    """Another stroke width, a bend and a slant, then SimCLR's view of at least half the image.

    Under SimCLR's view alone, stroke width and slant would tell two glyphs of one class apart.
    """
    keys = jax.random.split(key, 4)
    # Without the barriers, XLA would recompute each step for every pixel that the next one reads.
    barrier = jax.lax.optimization_barrier
    images = barrier(stroke_width(keys[0], images, mirror=mirror))
    images = barrier(bend(keys[1], images, mirror=mirror))
    images = barrier(affine(keys[2], images, mirror=False, strength=1.5))
    return contrastive(keys[3], images, mirror=mirror, area=(0.5, 1.0))


def stroke_width(key: PRNGKeyArray, images: Images, *, mirror: bool) -> Images:
    """Grow the brighter or the darker parts by up to a pixel.

    The background, which covers more of the image, grows less, so that thin strokes survive.
    """
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
    sides = padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]
    around = jnp.stack([images, *sides])
    growth = between(draw(key, 1, len(images))[0], -0.6, 1.0)
    growth = each(jnp.where(images.mean(axis=(1, 2, 3)) < 0.5, growth, -growth))
    towards = jnp.where(growth > 0, around.max(axis=0), around.min(axis=0))
    return images + abs(growth) * (towards - images)


def bend(key: PRNGKeyArray, images: Images, *, mirror: bool, amount: float = 0.05) -> Images:
    """Elastic distortion by a smooth field, with a standard deviation of `amount` of the side."""
    count, side = images.shape[:2]
    distances = np.linspace(0, KNOTS - 1, side)[:, None] - np.arange(KNOTS)
    bumps = np.exp(-0.5 * (distances / 0.6) ** 2, dtype=np.float32)
    bumps /= np.linalg.norm(bumps, axis=1, keepdims=True)
    knots = amount * side * jax.random.normal(key, (2, count, KNOTS, KNOTS))
    field = jnp.einsum("yi,anij,xj->anyx", bumps, knots, bumps)
    positions = field + np.indices((side, side), np.float32)[:, None]
    return bilinear(images, *jax.lax.optimization_barrier(positions))
