"""Packages whose exports load on first use, so that a command imports only what it needs."""

import importlib
from collections.abc import Callable
from typing import Any


def exports(package: str, **homes: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package`. `homes` has the submodule in which each name is defined.

    A name that is its own home stands for that submodule.
    """

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        return module if homes[name] == name else getattr(module, name)

    return load
