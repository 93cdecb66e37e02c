"""Objects as JSON plus arrays. Only classes marked `storable` are rebuilt, so no code is loaded."""

import dataclasses
import importlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from jaxossl.errors import InputError
from jaxossl.paths import replacing

_CLASSES: dict[str, type] = {}
# A class registers when its module is imported, and loading imports only those that it needs.
MODULES = {
    "calibration.blank": ("BlankFilter", "BlankFeatures"),
    "calibration.cutoff": ("Cutoff",),
    "calibration.share": ("Share",),
    "calibration.tables": ("Calibration",),
    "data.images": ("ImageFormat",),
    "frozen.detector": ("Space", "Signs", "FrozenDetector"),
    "methods.bdmatch": ("AllReject",),
    "methods.csi.detector": ("ShiftedContrast",),
    "methods.opencos": ("PrototypeDistance",),
    "methods.paf.detector": ("Instability",),
    "methods.prosub": ("OutsideSubspace",),
    "methods.sieve.detector": ("SieveSigns", "Screen", "ScreenThenDoubt"),
    "methods.t2t": ("Mismatch",),
    "methods.wad.anchors": ("AnchorDistance",),
    "models.anchor_head": ("NearestAnchors", "FarFromAnchors"),
    "models.heads": ("Linear", "Mlp", "UnitLinear"),
    "models.label_specific": ("Unpooled", "Pooled", "LabelSpecific", "BinaryLogits"),
    "models.network": ("Network", "Model", "Unchanged"),
    "models.open_heads": ("OneVsAll", "CosineLogits", "KnownOutputs", "Matching"),
    "models.portable": ("Program", "PortableModule", "PortableDetector"),
    "models.resnet": ("ResNet",),
    "models.scaling": ("Standardise",),
    "models.small": ("SmallNet", "TwoLayerCnn"),
    "models.vit": ("VisionTransformer",),
    "models.whitening": ("Whiten", "NoisyStandardise"),
    "models.wideresnet": ("WideResNet",),
    "predictor": ("Predictor",),
    "scores.detectors": ("Softmax",),
    "scores.from_heads": ("OneVsAllRejection", "NovelOutputs"),
}
# Slashes separate the levels of an array's name, and Orbax uses dots for the same.
_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", ".": "%2E"})
_LINEN_FIELDS = ("parent", "name")
C = TypeVar("C", bound=type)


class NotStorableError(TypeError):
    """The object holds something that only its author's code could rebuild."""


def storable(cls: C) -> C:
    """Allow a dataclass or Linen module in stored models. Its name and fields join the format.

    List it in `MODULES` too.
    """
    if _CLASSES.get(cls.__name__, cls).__module__ != cls.__module__:
        raise TypeError(f"Two storable classes are named {cls.__name__}. Rename one.")
    _CLASSES[cls.__name__] = cls
    return cls


def describe(value: Any, arrays: dict[str, np.ndarray], where: str = "") -> Any:
    """Turn `value` into JSON, moving its arrays into `arrays`."""
    import jax  # commands that store nothing still import `storable`

    if isinstance(value, np.ndarray | jax.Array):
        arrays[where] = np.array(value, order="C")
        return {"array": where}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [describe(item, arrays, f"{where}/{index}") for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        places = {key: f"{where}/{str(key).translate(_ESCAPES)}" for key in value}
        return {"dict": {key: describe(item, arrays, places[key]) for key, item in value.items()}}
    if _CLASSES.get(type(value).__name__) is not type(value):
        raise NotStorableError(type(value).__name__)
    stored: Any = value
    names = [field.name for field in dataclasses.fields(stored) if field.name not in _LINEN_FIELDS]
    fields = {name: describe(getattr(value, name), arrays, f"{where}/{name}") for name in names}
    return {"class": type(value).__name__, "fields": fields}


def rebuild(description: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The inverse of `describe`. Lists come back as tuples."""
    match description:
        case {"array": name}:
            return arrays[name]
        case {"dict": items}:
            return {key: rebuild(item, arrays) for key, item in items.items()}
        case {"class": name, "fields": fields}:
            return _class_named(name)(**rebuild({"dict": fields}, arrays))
        case list():
            return tuple(rebuild(item, arrays) for item in description)
    return description


def _class_named(name: str) -> type:
    for module, names in MODULES.items():
        if name in names:
            importlib.import_module(f"jaxossl.{module}")
    return _CLASSES[name]


def pack(value: Any) -> bytes:
    """`value` as a safetensors file, in which the array "json" holds its description."""
    arrays: dict[str, np.ndarray] = {}
    description = json.dumps(describe(value, arrays)).encode()
    return safetensors.numpy.save({**arrays, "json": np.frombuffer(description, np.uint8)})


def unpack(data: bytes) -> Any:
    """The inverse of `pack`."""
    arrays = safetensors.numpy.load(data)
    return rebuild(json.loads(arrays["json"].tobytes()), arrays)


def save(value: Any, path: Path) -> None:
    with replacing(path) as partial:
        partial.write_bytes(pack(value))


def load(path: Path) -> Any:
    try:
        return unpack(path.read_bytes())
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged or was not written by this version of jaxossl ({error!r}). "
            "Restore it from a copy, or upgrade jaxossl."
        ) from error
