"""Open-set semi-supervised learning in JAX."""

from typing import TYPE_CHECKING

from jaxossl import lazy

if TYPE_CHECKING:
    from jaxossl import scores, theory
    from jaxossl.api import embed, fit, load, predict
    from jaxossl.errors import InputError, RunError
    from jaxossl.runs.models import TrainedModel

__all__ = [
    "InputError",
    "RunError",
    "TrainedModel",
    "embed",
    "fit",
    "load",
    "predict",
    "scores",
    "theory",
]


__getattr__ = lazy.exports(
    __name__,
    InputError="errors",
    RunError="errors",
    TrainedModel="runs.models",
    embed="api",
    fit="api",
    load="api",
    predict="api",
    scores="scores",
    theory="theory",
)


def __dir__() -> list[str]:
    return __all__
