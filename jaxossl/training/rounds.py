"""What a method knows on the host: the task, and the run between two steps."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Int

from jaxossl import augment, runtime
from jaxossl.augment.symmetry import Turns
from jaxossl.augment.views import light_and_heavy
from jaxossl.models.network import Model, Outputs, Variables, jit_for
from jaxossl.models.tiles import Take, map_batches
from jaxossl.scores.detectors import Detector, passes_of

Rows = Int[np.ndarray, " rows"]
# All that a method carries from step to step, in arrays of fixed shapes. It starts with "labels"
# (one for each row of the image table, −1 in the pool), and with "labeled" and "pool", which hold
# each row's sampling weight.
Memory = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Task:
    """One table of images, with the labels that training may see.

    Attributes:
        take: Gives the uint8 images of some rows.
        labels: One for each row; −1 in the pool, which includes the held-out rows.
        held_out, held_out_labels: Labeled images hidden in the pool. No loss may use their labels.
        held_out_copies: Pool rows that copy a held-out image.
        hidden_copies: How many of those were labeled images, and are hidden with their original.
        declared_unknown: Pool rows that the user marked as belonging to no known class.
        mirror: Whether an image that is flipped left to right is still a likely image of its class.
        one_view: Whether predictions leave out the flipped image even so, as the papers' do.
        turns: How rotations by 90 degrees may be used on these images.
        pretrained: The backbone's starting "params" and "batch_stats", and the "constants" of its
            input scaling.
    """

    take: Take
    labels: Rows
    classes: int
    backbone: nn.Module
    held_out: Rows = field(default_factory=lambda: np.zeros(0, int))
    held_out_labels: Rows = field(default_factory=lambda: np.zeros(0, int))
    held_out_copies: Rows = field(default_factory=lambda: np.zeros(0, int))
    hidden_copies: int = 0
    declared_unknown: Rows = field(default_factory=lambda: np.zeros(0, int))
    mirror: bool = True
    one_view: bool = False
    turns: Turns = "predict"
    pretrained: Variables | None = None
    seed: int = 0

    @property
    def size(self) -> int:
        return len(self.labels)

    @cached_property
    def image_shape(self) -> tuple[int, ...]:
        return self.take(self.labeled[:1]).shape[1:]

    @cached_property
    def labeled(self) -> Rows:
        return np.flatnonzero(self.labels >= 0)

    @cached_property
    def pool(self) -> Rows:
        """The unlabeled rows. Where there are none, the labeled images stand in."""
        rows = np.flatnonzero(self.labels < 0)
        return rows if len(rows) else self.labeled

    @property
    def predicts_with_flip(self) -> bool:
        """Whether a prediction averages the outputs for an image and its flip."""
        return self.mirror and not self.one_view

    @property
    def light_and_heavy(self) -> tuple[augment.View, augment.View]:
        """The weak and the strong augmentation that suit these images."""
        return light_and_heavy(self.mirror, self.turns)

    def spread(self, rows: Rows, values: Any = 1.0) -> np.ndarray:
        """A float32 column of the table that holds `values` at `rows` and 0 elsewhere."""
        column = np.zeros((self.size, *np.shape(values)[1:]), np.float32)
        column[rows] = values
        return column

    def first_memory(self) -> Memory:
        """What every stage's memory holds before the method adds to it."""
        return {
            "labels": self.labels.astype(np.int32),
            "labeled": self.spread(self.labeled),
            "pool": self.spread(self.pool),
        }


@dataclass(kw_only=True)
class Round:
    """The run between two steps, as a stage's callbacks see it.

    A method changes `memory`, `archive` and `log` in place.

    Attributes:
        model: The stage's EMA model. In `start` and `begin`, the one that it starts from.
        finished: The final model of each earlier stage, by the stage's name.
        memory: NumPy arrays that enter the step. After `begin`, their shapes are fixed.
        archive: Arrays and numbers that only the host needs. It lasts across stages.
        log: Numbers for the history.
        progress: The share of the stage's steps that are done.
        rng: This round's random generator, which a resumed run repeats.
        index: The number of this round within the stage, from 0.
        sample: As much of the pool as can be scanned in a small share of a round's time: all of it
            in a long run, else a new draw each round.
    """

    task: Task
    model: Model
    finished: dict[str, Model]
    memory: Memory
    archive: dict[str, Any]
    index: int
    progress: float
    sample: Rows
    rng: np.random.Generator
    log: dict[str, float] = field(default_factory=dict)

    def scan(
        self,
        rows: Rows,
        view: augment.View = augment.plain,
        model: Model | None = None,
        exact: bool = False,
    ) -> dict[str, np.ndarray]:
        """The features and every head's output for one `view` of `rows`, in evaluation mode.

        It computes in training's dtype, or with `exact` in full float32, as predictions do.
        """
        seed = np.uint32(self.rng.integers(2**32))
        model = model or self.model
        jit = jax.jit if exact else jit_for(model.network)
        how: dict[str, Any] = {"view": view, "mirror": self.task.mirror, "exact": exact}
        return map_batches(_outputs, self.task.take, rows, model, seed, jit=jit, **how)

    def score(self, rows: Rows, detector: Detector) -> np.ndarray:
        """The `detector`'s score of the plain images at `rows`, in the float32 of predictions."""
        passes = passes_of(detector)
        return map_batches(_scores, self.task.take, rows, self.model, detector, passes=passes)


def _outputs(
    images: Array, batch_number: Array, model: Model, seed: Array, view: augment.View, mirror: bool
) -> Outputs:
    key = jax.random.fold_in(jax.random.key(seed), batch_number)
    return model(view(key, images, mirror=mirror), runtime.training_dtype())  # float32 if exact


def _scores(images: Array, batch_number: Array, model: Model, detector: Detector) -> Array:
    return detector(model, images, model(images))
