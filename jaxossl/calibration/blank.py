"""Finds blank and noise images: a lens cap, a failed scan, static.

A network that never saw such an image may give it any class with full confidence, and a low
unknown score. So they are told by their pixels, and no method's score has to change.
"""

import flax.struct
import numpy as np
from jaxtyping import Int, UInt8

from jaxossl.storage import storable
from jaxossl.vectors import X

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

    def __call__(self, images: X) -> X:
        """Which images of a batch, in [0, 1], are blank or noise."""
        contrast, coherence = _texture(images)
        return (contrast < self.contrast) | (coherence < self.coherence)


def _texture(images: X) -> tuple[X, X]:
    """Each image's standard deviation, and the correlation between its neighbouring pixels."""
    axes = (1, 2, 3)
    variance = ((images - images.mean(axis=(1, 2), keepdims=True)) ** 2).mean(axis=axes)
    down = ((images[:, 1:] - images[:, :-1]) ** 2).mean(axis=axes)
    across = ((images[:, :, 1:] - images[:, :, :-1]) ** 2).mean(axis=axes)
    return variance**0.5, 1 - (down + across) / (4 * variance + 1e-8)
