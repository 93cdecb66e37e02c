"""A method or backbone that `fit` got as a Python object: its checks, and its name in config.yaml.

A name is the same in every process, so that the same call can resume its run.
"""

import dataclasses
import functools
import re
from collections.abc import Mapping, Set
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxossl import catalog
from jaxossl.data.arrays import hash_array
from jaxossl.errors import InputError, cause
from jaxossl.training.method import Method

PREFIX = "python:"


def method_name(method: Any) -> str:
    """The catalog's name for one of its methods, else a name such as `python:MyMethod`."""
    cls = class_of(method)
    if not issubclass(cls, Method):
        raise InputError(
            f"method is {method!r:.80}. Give a name of `jaxossl methods`, or a subclass of "
            "jaxossl.methods.Method, or an instance of one."
        )
    return catalog.name_of(cls) or PREFIX + cls.__name__


def as_backbone(backbone: Any) -> nn.Module:
    """A module that `jax.jit` can take as a static argument, from a module or its class."""
    cls = class_of(backbone)
    if not issubclass(cls, nn.Module):
        raise InputError(
            f"backbone is {backbone!r:.80}. Give a name such as wrn-28-2, or a flax.linen.Module."
        )
    try:
        module = cls() if backbone is cls else backbone
        lists = {key: tuple(x) for key, x in fields_of(module).items() if isinstance(x, list)}
        module = module.clone(**lists)
        hash(module)
    except TypeError as error:
        raise InputError(
            f"The backbone {cls.__name__} cannot be used ({cause(error)}). Give an instance, "
            "whose fields are hashable: tuples rather than arrays or dicts."
        ) from error
    return module


def check_given(key: str, name: Any) -> None:
    """Refuse the bare name of an object, which comes from the config.yaml of a run."""
    if isinstance(name, str) and name.startswith(PREFIX):
        raise InputError(
            f"The {key} {name} was a Python object, which a config cannot hold. "
            f"Give it again, as in jaxossl.fit(..., {key}={name.removeprefix(PREFIX)})."
        )


def class_of(value: Any) -> type:
    return value if isinstance(value, type) else type(value)


def fields_of(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, without the two that Flax adds to every module."""
    added = ("parent", "name") if isinstance(instance, nn.Module) else ()
    names = (field.name for field in dataclasses.fields(instance) if field.name not in added)
    return {name: getattr(instance, name) for name in names}


def plain(value: Any) -> Any:
    """`value` as YAML can hold it. Whatever is not plain data becomes its `describe`."""
    match value:
        case np.generic():
            return plain(value.item())
        case tuple() | list():
            return [plain(item) for item in value]
        case Mapping():
            return {str(key): plain(item) for key, item in value.items()}
    return value if value is None or type(value) in (bool, int, float, str) else describe(value)


def describe(value: Any) -> str:
    """Like `repr`, but on one line and without memory addresses. An array counts by its hash."""
    match value:
        case np.generic():
            return repr(value.item())
        case np.ndarray() | jax.Array():
            return f"array({value.shape}, {hash_array(np.atleast_1d(value))[:16]})"
        case tuple() | list():
            return _call("", value, {})
        case Set():
            return _call("set", sorted(value, key=describe), {})
        case Mapping():
            return _call("dict", (), value)
        case functools.partial():
            return _call("partial", (value.func, *value.args), value.keywords)
        case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return _call(type(value).__name__, (), fields_of(value))
        case _ if callable(value) and hasattr(value, "__name__"):
            return value.__name__
    return re.sub(r" at 0x[0-9a-fA-F]+", "", " ".join(repr(value).split()))


def _call(name: str, arguments: Any, keywords: Mapping[Any, Any]) -> str:
    named = (f"{key}={describe(value)}" for key, value in keywords.items())
    return f"{name}({', '.join([*map(describe, arguments), *named])})"
