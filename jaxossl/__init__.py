"""Open-set semi-supervised learning in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxossl import scores, theory
    from jaxossl.api import fit, load, predict
    from jaxossl.errors import InputError, RunError

__all__ = ["InputError", "RunError", "fit", "load", "predict", "scores", "theory"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `jaxossl --help` does not wait for JAX."""
    if name in ("scores", "theory"):
        return importlib.import_module(f"jaxossl.{name}")
    if name in __all__:
        module = "errors" if name.endswith("Error") else "api"
        return getattr(importlib.import_module(f"jaxossl.{module}"), name)
    raise AttributeError(f"module 'jaxossl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
