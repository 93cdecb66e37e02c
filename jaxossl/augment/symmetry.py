"""Tells from the pixels whether images may be mirrored, and whether they have an upright.

If a transformation leaves the distribution of images alone, an image's nearest neighbour is as
likely to be a transformed image as an original one.
"""

import numpy as np
from jaxtyping import Float, Int, UInt8

SAMPLE = 1500
SIDE = 16
Images = UInt8[np.ndarray, "n side side channels"]
Thumbnails = Float[np.ndarray, "n side side"]


def may_mirror(images: Images, labeled: Images, labels: Int[np.ndarray, " n"]) -> bool:
    """False for digits and text, and also where mirroring turns one class into another."""
    thumbnails = _thumbnails(images)
    if _original_share(thumbnails, [thumbnails[:, :, ::-1]]) > 0.58:
        return False
    thumbnails = _thumbnails(labeled)
    plain, mirrored = (
        labels[_similarity(queries, thumbnails).argmax(axis=1)] == labels
        for queries in (thumbnails, thumbnails[:, :, ::-1])
    )
    lost = np.bincount(labels, plain.astype(int) - mirrored)
    return not (lost >= np.maximum(3, 0.5 * np.bincount(labels))).any()


def has_upright(images: Images) -> bool:
    """False for aerial and microscope images, where no network can tell a quarter turn."""
    thumbnails = _thumbnails(images)
    turned = [np.rot90(thumbnails, turns, (1, 2)) for turns in (1, 2, 3)]
    return _original_share(thumbnails, turned) > 0.28 + len(images) ** -0.5  # chance is 0.25


def _thumbnails(images: Images) -> Thumbnails:
    side = images.shape[1]
    # Area weights, which are symmetric, so that shrinking commutes with mirroring and turning.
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
    nearest = [_similarity(thumbnails, other).max(axis=1) for other in (thumbnails, *transformed)]
    return float(np.mean(nearest[0] > np.max(nearest[1:], axis=0)))
