"""Batched, jittable views of square images: `view(key, images, *, mirror) -> images`."""

from jaxossl.augment import operations
from jaxossl.augment.base import View, plain
from jaxossl.augment.colour import (
    WAD_COLOURS,
    Strengths,
    colour_jitter,
    contrastive,
    gaussian_noise,
    jitter,
)
from jaxossl.augment.geometry import affine, all_rotations, flip, random_rotations, rotate, weak
from jaxossl.augment.randaugment import cutout, strong

turn, all_turns = rotate, all_rotations  # other public names for the same functions

__all__ = [
    "WAD_COLOURS",
    "Strengths",
    "View",
    "affine",
    "all_rotations",
    "all_turns",
    "colour_jitter",
    "contrastive",
    "cutout",
    "flip",
    "gaussian_noise",
    "jitter",
    "operations",
    "plain",
    "random_rotations",
    "rotate",
    "strong",
    "turn",
    "weak",
]
