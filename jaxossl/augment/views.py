"""The light and heavy views that suit a data set, for the methods that choose their own."""

from functools import cache, partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxossl.augment.base import View
from jaxossl.augment.colour import colour_jitter, contrastive
from jaxossl.augment.geometry import affine, flip, random_rotations, weak
from jaxossl.augment.glyphs import redraw
from jaxossl.augment.randaugment import cutout, strong
from jaxossl.augment.symmetry import Turns

_strong = partial(strong, policy="sieve")


def light_and_heavy(mirror: bool, turns: Turns) -> tuple[View, View]:
    """Images that cannot be flipped are mostly glyphs, which RandAugment's shifts cut apart."""
    light, heavy = (weak, _strong) if mirror else (affine, _distort)
    return (_then_rotate(light), _then_rotate(heavy)) if turns == "augment" else (light, heavy)


def shared_view(view: View, mirror: bool, turns: Turns) -> View:
    """The view of the same kind that suits the data: weak, strong or contrastive.

    A view of none of these kinds is part of its method, and stays.
    """
    light, heavy = light_and_heavy(mirror, turns)
    crop = contrastive if mirror else redraw
    kinds: dict[object, View] = {flip: light, weak: light, strong: heavy, contrastive: crop}
    return kinds.get(view.func if isinstance(view, partial) else view, view)


@cache  # a view is a static argument, so a new function would compile again
def _then_rotate(view: View) -> View:
    def rotated(key: Array, images: Array, *, mirror: bool) -> Array:
        rotation_key, view_key = jax.random.split(key)
        return random_rotations(rotation_key, view(view_key, images, mirror=mirror))[0]

    return rotated


def _distort(key: Array, images: Array, *, mirror: bool) -> Array:
    colour, warp, cut = jax.random.split(key, 3)
    images = colour_jitter(colour, images, mirror=mirror)
    images = affine(warp, images, mirror=mirror, strength=2.0)
    return cutout(cut, images, mirror=mirror, size=0.25)


def half_and_half(first: View, second: View) -> View:
    """`first` on one half of the batch, and `second` on the other."""

    def view(key: Array, images: Array, *, mirror: bool) -> Array:
        parts = zip((first, second), jax.random.split(key), jnp.array_split(images, 2), strict=True)
        return jnp.concatenate([view(key, half, mirror=mirror) for view, key, half in parts])

    return view
