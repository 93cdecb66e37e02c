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
from jaxossl.augment.geometry import affine, all_turns, flip, turn, weak
from jaxossl.augment.randaugment import cutout, strong

__all__ = [
    "WAD_COLOURS",
    "Strengths",
    "View",
    "affine",
    "all_turns",
    "colour_jitter",
    "contrastive",
    "cutout",
    "flip",
    "gaussian_noise",
    "jitter",
    "operations",
    "plain",
    "strong",
    "turn",
    "weak",
]
