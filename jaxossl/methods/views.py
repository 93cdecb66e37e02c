"""The light and heavy views that sieve and its labeled-only rival choose for a data set."""

from functools import partial

import jax
from jaxtyping import Array

from jaxossl import augment
from jaxossl.methods.rounds import Task

_strong = partial(augment.strong, policy="sieve")


def light_and_heavy(task: Task) -> tuple[augment.View, augment.View]:
    """Images that cannot be mirrored are mostly glyphs, which RandAugment's shifts cut apart."""
    return (augment.weak, _strong) if task.mirror else (augment.affine, _distort)


def _distort(key: Array, images: Array, *, mirror: bool) -> Array:
    colour, warp, cut = jax.random.split(key, 3)
    images = augment.colour_jitter(colour, images, mirror=mirror)
    images = augment.affine(warp, images, mirror=mirror, strength=2.0)
    return augment.cutout(cut, images, mirror=mirror, size=0.25)
