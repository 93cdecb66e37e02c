"""Test images that are also training images, which flatter every measure."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import UInt8

from jaxossl.data import ImageSet, Source
from jaxossl.data.arrays import blocks
from jaxossl.data.cache import short_hash

OVERLAP = "The training data holds copies of"  # how the note begins
Fingerprints = UInt8[np.ndarray, "images 2 8"]


def overlap_notes(labeled: int, pool: int, example: str | None) -> list[str]:
    """From the number of test images with a copy among the labeled images, and in the pool."""
    if not (count := labeled + pool):
        return []
    return [
        f"{OVERLAP} {count:,} test image{'s' * (count > 1)}, so the test results may be too good: "
        f"{labeled:,} among the labeled images and {pool:,} in the pool, such as {example}. "
        "Test on images that the model has not seen."
    ]


def image_name(images: ImageSet, row: int) -> str:
    return images.paths[row] if images.files and images.files[row] else f"row {images.paths[row]}"


def fingerprints(source: Source, images: ImageSet) -> Fingerprints:
    """Two hashes of each image that was read from `source`: as it is stored, and as decoded.

    The second finds a copy in another lossless format. The first serves where pixels are not kept.
    """
    assert images.kept is not None
    stored = source.select(images.kept).content_keys()
    decoded = (short_hash(row.tobytes()) for block in blocks(images.images) for row in block)
    digits = "".join(one[:16] + other[:16] for one, other in zip(stored, decoded, strict=True))
    return np.frombuffer(bytes.fromhex(digits), np.uint8).reshape(-1, 2, 8)


def exact_overlap_notes(
    source: Source, test: ImageSet, training: Mapping[str, Fingerprints]
) -> list[str]:
    """`overlap_notes`, where only the fingerprints of the `labeled` images and `pool` are left."""
    ours = fingerprints(source, test).view(np.uint64)
    labeled, pool = (
        np.isin(ours, np.array(training[part]).view(np.uint64)).any(axis=(1, 2))
        for part in ("labeled", "pool")
    )
    example = image_name(test, int((labeled | pool).argmax()))
    return overlap_notes(int(labeled.sum()), int((pool & ~labeled).sum()), example)
