"""Builds a settings dataclass from what a user typed, checking every key, type and range."""

import contextlib
import dataclasses
import math
import os
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from jaxossl.errors import InputError, unknown_name

# A plain int is at least 1 and a plain float at least 0. These have other ranges.
Count = Annotated[int, "a whole number from 0 to 4294967295", lambda value: 0 <= value < 2**32]
Fraction = Annotated[float, "a number from 0 to 1", lambda value: 0 <= value <= 1]
Positive = Annotated[float, "a number above 0", lambda value: 0 < value < math.inf]

_PLAIN = {
    int: Annotated[int, "a whole number, 1 or more", lambda value: value >= 1],
    float: Annotated[float, "a number, 0 or more", lambda value: 0 <= value < math.inf],
    bool: Annotated[bool, "true or false", lambda value: True],
    str: Annotated[str, "text", lambda value: True],
    types.NoneType: Annotated[None, "null", lambda value: True],
}
T = TypeVar("T")


def keys_of(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def build(cls: type[T], values: Mapping[str, Any], kind: str) -> T:
    """`cls(**values)`, where `kind` says in errors whose keys these are."""
    return cls(**checked(cls, values, kind))


def checked(cls: Any, values: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """`values` in the types of those fields of `cls`."""
    hints = typing.get_type_hints(cls, include_extras=True) if values else {}
    for key in values:
        if key not in keys_of(cls):
            raise unknown_name(kind, str(key), keys_of(cls))
    return {key: _checked(key, value, hints[key]) for key, value in values.items()}


def check_fields(instance: Any, prefix: str = "") -> None:
    """The checks of `build`, for the `__post_init__` of a frozen dataclass."""
    for key, hint in typing.get_type_hints(type(instance), include_extras=True).items():
        object.__setattr__(instance, key, _checked(prefix + key, getattr(instance, key), hint))


def _checked(key: str, value: Any, hint: Any) -> Any:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    expected = []
    for option in typing.get_args(hint) if is_union else (hint,):
        option = _PLAIN.get(option, option)
        if typing.get_origin(option) is Literal:
            if value in typing.get_args(option):
                return value
            expected += [repr(choice) for choice in typing.get_args(option)]
        elif typing.get_origin(option) is Annotated:
            kind, words, holds = typing.get_args(option)
            typed = os.fspath(value) if isinstance(value, os.PathLike) else _as_number(value, kind)
            if type(typed) is kind and holds(typed):
                return typed
            expected.append(words)
        else:  # a list or mapping, which its owner checks
            return tuple(value) if isinstance(value, list) else value
    raise InputError(f"{key} is {value!r}. It must be {' or '.join(expected)}.")


def _as_number(value: Any, kind: type) -> Any:
    """YAML reads 1e-3 as text and 1 as an int, and NumPy has number types of its own."""
    if kind in (int, float) and not isinstance(value, bool):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if kind(float(value)) == float(value):
                return kind(float(value))
    return value
