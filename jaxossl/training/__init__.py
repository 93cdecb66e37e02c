"""The one trainer, and its parts for a training loop of your own."""

from typing import TYPE_CHECKING

from jaxossl import lazy

if TYPE_CHECKING:
    from jaxossl.training.start import first_state
    from jaxossl.training.step import Learner, State
    from jaxossl.training.table import Sampler
    from jaxossl.training.trainer import Trainer

__all__ = ["Learner", "Sampler", "State", "Trainer", "first_state"]

__getattr__ = lazy.exports(
    __name__, Learner="step", Sampler="table", State="step", Trainer="trainer", first_state="start"
)
