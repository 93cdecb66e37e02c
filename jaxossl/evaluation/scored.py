"""Images with a model's verdict on each, and all that a finished run has found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxossl.calibration.cutoff import Cutoff
from jaxossl.calibration.share import Share
from jaxossl.calibration.tables import Calibration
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
    is_blank: Bool[np.ndarray, " images"] | bool = False
    calibration: Calibration | None = None

    @property
    def label(self) -> np.ndarray:
        """The name of the best known class, also for an unknown image."""
        return np.array(self.classes)[self.logits.argmax(axis=1)]

    @property
    def probabilities(self) -> Float[np.ndarray, "images classes"]:
        """The softmax over the known classes. SciPy's would slow the start of `predict`."""
        weights = np.exp(self.logits - self.logits.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    @property
    def confidence(self) -> Float[np.ndarray, " images"]:
        """The max-softmax probability."""
        return self.probabilities.max(axis=1)

    @property
    def is_unknown(self) -> Bool[np.ndarray, " images"]:
        return (self.unknown_score > np.float32(self.threshold)) | self.is_blank

    @property
    def p_correct(self) -> Float[np.ndarray, " images"]:
        """The chance of a known class and the right label. NaN without a calibration."""
        if self.calibration is None:
            return np.full_like(self.unknown_score, np.nan)
        return self.calibration.p_correct(self.logits, self.unknown_score, self.is_blank)

    def columns(self) -> dict[str, np.ndarray]:
        return {
            "path": np.array(self.images.paths, str),
            "label": self.label,
            "confidence": self.confidence,
            "unknown_score": self.unknown_score,
            "is_unknown": self.is_unknown,
            "p_correct": self.p_correct,
        }

    def for_every_input(self, values: np.ndarray) -> np.ndarray:
        """`values` of the images, with a blank row in the place of each that could not be read.

        Blank is empty for text, NaN for floats and -1 for whole numbers. For a flag it is true, so
        that a caller who trusts all that is not unknown does not trust a damaged image.
        """
        if not self.images.skipped:
            return values
        blank = {"U": "", "f": np.nan, "i": -1, "b": True, "O": None}[values.dtype.kind]
        shape = len(values) + len(self.images.skipped), *values.shape[1:]
        rows = np.full(shape, blank, values.dtype)
        rows[self.images.kept] = values
        return rows


def typed_columns(cells: Mapping[str, list[str]]) -> dict[str, np.ndarray]:
    """The `columns` of a `Scored` again, from their text in a CSV."""
    return {
        "path": np.array(cells["path"], str),
        "label": np.array(cells["label"], str),
        "confidence": np.array(cells["confidence"], np.float32),
        "unknown_score": np.array(cells["unknown_score"], np.float32),
        "is_unknown": np.array(cells["is_unknown"], str) == "true",
        # The tables of 0.2.0 lack this column.
        "p_correct": np.array(
            [cell or "nan" for cell in cells.get("p_correct", [""] * len(cells["path"]))],
            np.float32,
        ),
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
class Findings:
    """The one result of a run, on pixels or on features. Its files and report are made from it.

    Attributes:
        pool: Its labels are the hidden truth where a protocol knows it.
        declared_unknown: The pool images that the user called unknown.
        share: Of unknown images in the pool.
        held_out_accuracy: On `held_out_count` labeled images that the classifier was not fitted to.
        seconds: Of training, over all starts.
        notes: Sentences for the user.
        files: The method's own storable objects for the run folder, by file name.
    """

    method: str
    backbone: str
    labeled: Scored
    pool: Scored
    test: Scored | None
    declared_unknown: Bool[np.ndarray, " pool"]
    cutoff: Cutoff
    share: Share | None
    held_out_accuracy: float | None
    held_out_count: int
    comparison: Comparison | None
    steps: int
    seconds: float
    notes: tuple[str, ...]
    files: Mapping[str, Any] = field(default_factory=dict)
