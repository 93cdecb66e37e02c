"""The interface that every method implements."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from jaxossl.calibration.cutoff import FEWEST_HELD_OUT, Cutoff
from jaxossl.calibration.share import Share
from jaxossl.scores.detectors import Detector, Softmax
from jaxossl.training.rounds import Round, Task
from jaxossl.training.stage import Stage


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What a method concludes from its final model.

    Attributes:
        detector: Gives each image its unknown score.
        cutoff, share: A method's own estimates. Left out, they come from the run's calibration.
        mistaken: Of the images that look unknown, the part that training wrongly made look so.
        notes: Sentences for the user.
        files: Storable objects to keep in the run folder, by file name.
        labels_only: Ship a classifier trained on the labels alone, in place of the final model.
    """

    detector: Detector = field(default_factory=Softmax)
    cutoff: Cutoff | None = None
    share: Share | None = None
    mistaken: float = 0.0
    notes: tuple[str, ...] = ()
    files: Mapping[str, Any] = field(default_factory=dict)
    labels_only: bool = False


@dataclass(frozen=True, kw_only=True)
class Method(abc.ABC):
    """A frozen dataclass whose fields are its settings. Nothing that changes is kept on `self`."""

    paper_steps: ClassVar[int] = 10_000  # the whole published schedule
    uses_pool: ClassVar[bool] = True
    has_frozen_form: ClassVar[bool] = False  # whether jaxossl.frozen stands in on fixed features

    @abc.abstractmethod
    def stages(self, task: Task) -> list[Stage]:
        """What to train, in order. Raise `InputError` here if the task does not suit."""

    def protocol_steps(self, task: Task, in_full: bool) -> int:
        """The steps of `steps=paper` (`in_full`), or of a protocol's default on an accelerator."""
        return self.paper_steps

    def hold_out(self, counts: np.ndarray, on_protocol: bool) -> np.ndarray:
        """How many of each class's labeled images to hide in the pool, to calibrate the cutoff."""
        tenth = counts // 10
        return tenth if not on_protocol and tenth.sum() >= FEWEST_HELD_OUT else 0 * tenth

    def cpu_images(self, task: Task) -> int:
        """The training images of a default run on a CPU."""
        return 560_000

    def finish(self, run: Round) -> Verdict:
        """Choose the detector, given the final model. The default is max-softmax."""
        return Verdict()
