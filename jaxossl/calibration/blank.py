"""Finds blank and noise images: a lens cap, a failed scan, static.

A network that never saw such an image may give it any class with full confidence, and a low
unknown score. So they are told apart here, and no method's score has to change.
"""

from typing import Any

import flax.struct
import numpy as np
from jaxtyping import Float, Int, UInt8

from jaxossl.storage import storable
from jaxossl.vectors import ANY_LENGTH, X, unit

SAMPLE = 200  # labeled images of each class that set the limits
# Each limit is a share of what the plainest class has, and never more than a fixed value.
CONTRAST_SHARE, MOST_CONTRAST = 0.4, 0.03
COHERENCE_SHARE, MOST_COHERENCE = 0.6, 0.3


@storable
@flax.struct.dataclass
class BlankFilter:
    """An image is blank if its contrast is below the first limit, and noise below the second."""

    contrast: float
    coherence: float

    @classmethod
    def fit(
        cls, images: UInt8[np.ndarray, "images h w c"], labels: Int[np.ndarray, " images"]
    ) -> "BlankFilter":
        """A class whose own images are blank or noise lowers the limits, so that it passes."""
        classes = [np.flatnonzero(labels == k)[:SAMPLE] for k in np.unique(labels)]
        lows = [np.quantile(_texture(images[rows] / np.float32(255)), 0.03, 1) for rows in classes]
        contrast, coherence = np.min(lows, axis=0).tolist()
        return cls(
            min(CONTRAST_SHARE * contrast, MOST_CONTRAST) if contrast > 1e-4 else -1.0,
            min(COHERENCE_SHARE * coherence, MOST_COHERENCE) if coherence > 0.3 else -2.0,
        )

    def __call__(self, images: X, features: Any = None) -> X:
        """Which images of a batch, in [0, 1], are blank or noise."""
        contrast, coherence = _texture(images)
        return (contrast < self.contrast) | (coherence < self.coherence)


@storable
@flax.struct.dataclass
class BlankFeatures:
    """The same for a frozen backbone, whose runs keep no pixels.

    Attributes:
        examples: Its unit-length features of `blank_examples`.
        limits: The cosine to each, above which an image is taken for one like it.
    """

    examples: Float[np.ndarray, "examples width"]
    limits: Float[np.ndarray, " examples"]

    @classmethod
    def fit(
        cls,
        examples: Float[np.ndarray, "examples width"],
        labeled: Float[np.ndarray, "images width"],
        labels: Int[np.ndarray, " images"],
    ) -> "BlankFeatures":
        """A limit lies halfway between the example and the class that comes closest to it."""
        examples = unit(examples, ANY_LENGTH)
        cosines = unit(labeled, ANY_LENGTH) @ examples.T
        highs = [np.quantile(cosines[labels == k], 0.97, axis=0) for k in np.unique(labels)]
        closest = np.max(highs, axis=0)
        # Where a labeled class looks like the example, no cosine reaches the limit.
        limits = np.where(closest < 0.85, (1 + closest) / 2, 2)
        return cls(examples, limits.astype(np.float32))

    def __call__(self, images: Any, features: X) -> X:
        return (unit(features, ANY_LENGTH) @ self.examples.T > self.limits).any(axis=1)


def blank_examples(side: int) -> list[UInt8[np.ndarray, "height width 3"]]:
    """Flat colours, dark frames and static, as square images and as a camera's wide ones."""
    rng, examples = np.random.default_rng(0), []
    for shape in ((side, side), (side, side * 4 // 3)):
        flat = [np.full((*shape, 3), colour) for colour in (0, 128, 255, (135, 190, 235))]
        dark = [rng.normal(level, level / 5, (*shape, 3)) for level in (5, 15)]
        grey = [rng.integers(0, 256, (*shape, 1)), rng.normal(128, 20, (*shape, 1))]
        examples += [*flat, *dark, rng.integers(0, 256, (*shape, 3))]
        examples += [static.repeat(3, axis=2) for static in grey]
    return [example.clip(0, 255).astype(np.uint8) for example in examples]


def _texture(images: X) -> tuple[X, X]:
    """Each image's standard deviation, and the correlation between its neighbouring pixels."""
    axes = (1, 2, 3)
    variance = ((images - images.mean(axis=(1, 2), keepdims=True)) ** 2).mean(axis=axes)
    down = ((images[:, 1:] - images[:, :-1]) ** 2).mean(axis=axes)
    across = ((images[:, :, 1:] - images[:, :, :-1]) ** 2).mean(axis=axes)
    return variance**0.5, 1 - (down + across) / (4 * variance + 1e-8)
