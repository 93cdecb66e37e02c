"""What a calibration rests on: a final model's outputs for held-out labels and for the pool."""

from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxossl.calibration.tables import margins

Scores = Float[np.ndarray, " _images"]
FEWEST_POOL = 30  # fewer images show no shape and make no neighbourhoods
USUAL_ACCURACY, USUAL_ACCURACY_LABELS = 0.85, 4  # a prior, and the labels that it counts as


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Any of the sets may be empty.

    Attributes:
        held_out: Unknown scores of known images that the detector was not fitted to.
        held_out_classes: Their labels.
        held_out_logits: From a classifier that was not fitted to them. None if there is none.
        held_out_in_pool: Which of them were labeled from the pool, so may have been asked for.
        some_asked_for: Whether any was found to be so. `usable` sets it.
        independence: How many independent images one of them counts as.
        pool: The pool's unknown scores.
        fold_logits: The pool's, where `held_out_logits` come from other fits than the final one.
        as_if_unknown: Scores of labels from fits that lack their whole class.
        trained: Scores of labels that were trained on. New known images score higher.
    """

    held_out: Scores
    held_out_classes: Int[np.ndarray, " held_out"]
    held_out_logits: Float[np.ndarray, "held_out classes"] | None
    held_out_in_pool: Bool[np.ndarray, " held_out"] | None = None
    some_asked_for: bool = False
    independence: float = 1.0
    pool: Scores
    pool_logits: Float[np.ndarray, "pool classes"]
    fold_logits: Float[np.ndarray, "pool classes"] | None = None
    as_if_unknown: Scores = field(default_factory=lambda: np.zeros(0))
    trained: Scores = field(default_factory=lambda: np.zeros(0))

    @property
    def classes(self) -> int:
        return max(2, self.pool_logits.shape[1])

    @property
    def right(self) -> Bool[np.ndarray, " held_out"]:
        if self.held_out_logits is None:
            return np.zeros(0, bool)
        return self.held_out_logits.argmax(axis=1) == self.held_out_classes

    @property
    def skill(self) -> float:
        """The held-out accuracy, scaled so that chance is 0."""
        hits = self.right.sum() + USUAL_ACCURACY * USUAL_ACCURACY_LABELS
        accuracy, chance = hits / (len(self.right) + USUAL_ACCURACY_LABELS), 1 / self.classes
        return float((accuracy - chance) / (1 - chance))

    @property
    def class_weights(self) -> Float[np.ndarray, " held_out"]:
        """With these, the held-out labels mix their classes as the pool's known images do."""
        if not len(classes := self.held_out_classes):
            return np.zeros(0)
        # A class's own labels say how high its images go, since the classes differ in that.
        limits = np.full(self.classes, np.quantile(self.held_out, 0.75))
        for k in np.unique(classes):
            own = self.held_out[classes == k]
            limits[k] += (np.quantile(own, 0.75) - limits[k]) * len(own) / (len(own) + 10)
        guesses = self.pool_logits.argmax(axis=1)
        in_pool = np.bincount(guesses[self.pool <= limits[guesses]], minlength=self.classes) + 5
        return in_pool[classes] / np.bincount(classes)[classes]

    def usable(self) -> "Evidence":
        """With finite scores, and without the labels that are no fair sample."""
        scores = {name: finite(getattr(self, name)) for name in ("held_out", "pool", "trained")}
        fair, logits = ~self._were_asked_for(), self.held_out_logits
        return replace(
            self,
            held_out=scores["held_out"][fair],
            held_out_classes=self.held_out_classes[fair],
            held_out_logits=None if logits is None else logits[fair],
            held_out_in_pool=None,
            some_asked_for=not fair.all(),
            pool=scores["pool"],
            trained=scores["trained"],
        )

    def _were_asked_for(self) -> Bool[np.ndarray, " held_out"]:
        """`suggest` asks for the hardest images, so labels from the pool may be a biased sample.

        They are left out if they are harder than the others, in each class that has others.
        """
        classes, in_pool = self.held_out_classes, self.held_out_in_pool
        if in_pool is None or in_pool.all() or not in_pool.any():
            return np.zeros(len(classes), bool)
        asked = in_pool & np.isin(classes, classes[~in_pool])
        hardness = [self.held_out]
        if self.held_out_logits is not None:
            hardness.append(-margins(self.held_out_logits))
        ranks = np.argsort(np.argsort(hardness, axis=1), axis=1) / len(classes)
        is_harder = (
            asked.any() and (ranks[:, asked].mean(1) > ranks[:, ~in_pool].mean(1) + 0.05).any()
        )
        return asked & is_harder


def finite(values: Scores) -> Scores:
    """A run that diverged must still end with its results."""
    values = np.asarray(values, np.float64)
    low, high = np.quantile(np.r_[values[np.isfinite(values)], 0], [0, 1])
    return np.nan_to_num(values, nan=high, posinf=high, neginf=low)
