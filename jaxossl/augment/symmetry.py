"""Tells from the pixels whether images may be flipped, and whether they have an upright.

If a transformation leaves the distribution of images alone, an image's nearest neighbour is as
likely to be a transformed image as an original one.
"""

from typing import Literal

import numpy as np
from jaxtyping import Float, Int, UInt8

SAMPLE = 1500
SIDE = 16
FEWEST_TO_ROTATE = 200  # with fewer images, an upright could go unnoticed
# The values of the setting `turns`: rotations are a task to learn, an augmentation, or unused.
Turns = Literal["predict", "augment", "none"]
Labels = Int[np.ndarray, " n"]
Images = UInt8[np.ndarray, "n side side channels"]
Thumbnails = Float[np.ndarray, "n side side"]


def may_mirror(images: Images, labeled: Images, labels: Labels) -> bool:
    """The setting `mirror`: False for digits and text, and where a flip changes the class."""
    thumbnails, known = _thumbnails(images), _thumbnails(labeled)
    is_likely = _original_share(thumbnails, [thumbnails[:, :, ::-1]]) < 0.58  # chance is 0.5
    return is_likely and _keeps_classes(known, known[:, :, ::-1], labels)


def use_of_turns(images: Images, labeled: Images, labels: Labels) -> Turns:
    """The setting `turns`.

    Aerial and microscope images have no upright. Their rotation cannot be predicted, but rotating
    them is a free augmentation.
    """
    thumbnails, known = _thumbnails(images), _thumbnails(labeled)
    # Without an upright, the share is 0.25, give or take the sampling noise.
    if _original_share(thumbnails, _rotations(thumbnails)) > 0.28 + len(images) ** -0.5:
        return "predict"
    harmless = all(_keeps_classes(known, rotated, labels) for rotated in _rotations(known))
    return "augment" if harmless and len(images) >= FEWEST_TO_ROTATE else "none"


def _rotations(thumbnails: Thumbnails) -> list[Thumbnails]:
    return [np.rot90(thumbnails, quarters, (1, 2)) for quarters in (1, 2, 3)]


def _keeps_classes(thumbnails: Thumbnails, transformed: Thumbnails, labels: Labels) -> bool:
    """Whether no class loses half of its images to the others, going by the nearest neighbour."""
    before, after = (
        labels[_similarity(queries, thumbnails).argmax(axis=1)] == labels
        for queries in (thumbnails, transformed)
    )
    lost = np.bincount(labels, before.astype(int) - after)
    return not (lost >= np.maximum(3, 0.5 * np.bincount(labels))).any()


def _thumbnails(images: Images) -> Thumbnails:
    side = images.shape[1]
    # Area weights, which are symmetric, so that shrinking commutes with flips and rotations.
    edges = np.linspace(0, side, min(SIDE, side) + 1)[:, None] - np.arange(side)
    shrink = np.diff(np.clip(edges, 0, 1), axis=0).astype(np.float32)
    small = np.stack(
        [shrink @ image.mean(axis=-1, dtype=np.float32) @ shrink.T for image in images]
    )
    small -= small.mean(axis=(1, 2), keepdims=True)
    return small / (np.linalg.norm(small, axis=(1, 2), keepdims=True) + 1e-6)


def _similarity(queries: Thumbnails, others: Thumbnails) -> Float[np.ndarray, "n n"]:
    """Correlations, leaving out each image's own copy."""
    similarity = queries.reshape(len(queries), -1) @ others.reshape(len(others), -1).T
    np.fill_diagonal(similarity, -np.inf)
    return similarity


def _original_share(thumbnails: Thumbnails, transformed: list[Thumbnails]) -> float:
    """The share of the images whose nearest neighbour is an original, not a transformed one."""
    nearest = [_similarity(thumbnails, other).max(axis=1) for other in (thumbnails, *transformed)]
    return float(np.mean(nearest[0] > np.max(nearest[1:], axis=0)))
