"""Images with a model's verdict on each, and all that a finished run has found."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from jaxossl.calibration.cutoff import Cutoff
from jaxossl.calibration.share import Share
from jaxossl.data import ImageSet


@dataclass(frozen=True, kw_only=True)
class Scored:
    """`images.labels` holds the true class names where they are known, else it is None."""

    images: ImageSet
    classes: tuple[str, ...]
    threshold: float
    logits: Float[np.ndarray, "images classes"]
    features: Float[np.ndarray, "images width"]
    unknown_score: Float[np.ndarray, " images"]

    @property
    def label(self) -> np.ndarray:
        """The name of the best known class, also for an unknown image."""
        return np.array(self.classes)[self.logits.argmax(axis=1)]

    @property
    def confidence(self) -> Float[np.ndarray, " images"]:
        return 1 / np.exp(self.logits - self.logits.max(axis=1, keepdims=True)).sum(axis=1)

    @property
    def is_unknown(self) -> Bool[np.ndarray, " images"]:
        return self.unknown_score > np.float32(self.threshold)

    def columns(self) -> dict[str, np.ndarray]:
        return {
            "path": np.array(self.images.paths, str),
            "label": self.label,
            "confidence": self.confidence,
            "unknown_score": self.unknown_score,
            "is_unknown": self.is_unknown,
        }


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Accuracy with and without the pool, on the same `count` images of the kind `on`."""

    on: str  # "test images", "held-out labels" or "cross-fitted labels"
    count: int
    with_pool: float
    labels_only: float
    labels_only_auroc: float | None = None


@dataclass(frozen=True, kw_only=True)
class Results:
    """What learning found.

    Attributes:
        held_out_accuracy: On `held_out_count` labeled images that the classifier was not fitted to.
        seconds: Of training, over all starts.
        notes: Sentences for the user.
    """

    labeled: Scored
    pool: Scored
    test: Scored | None
    share: Share | None
    held_out_accuracy: float | None
    held_out_count: int
    comparison: Comparison | None
    steps: int
    seconds: float
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Findings(Results):
    """Everything that a run's files and its report are written from.

    The pool's labels are the hidden truth where a protocol knows it. `declared_unknown` marks the
    pool images that the user called unknown.
    """

    method: str
    backbone: str
    declared_unknown: Bool[np.ndarray, " pool"]
    cutoff: Cutoff
