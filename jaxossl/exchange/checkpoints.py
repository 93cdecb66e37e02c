"""PyTorch's checkpoint files. Reading one never runs code from it."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxossl.errors import InputError, some, unknown_name
from jaxossl.exchange.names import Weights

ABOUT = "jaxossl"  # the entry in which our own exports keep their classes and input scaling
T2T_MATCHING = "cmm_state_dict."  # T2T saves its detector beside the network
# Training scripts save accuracies and options beside the weights. These are read as blanks.
BLANKED = (
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
    "numpy.dtype",
    "numpy.ndarray",
    "argparse.Namespace",
)
_WRAPPERS = re.compile(r"(?<![^.])(module|backbone|_orig_mod)\.")
_BLOCK = re.compile(r"(|.*?\.)(block[123]\.layer|layer[1-4])\.\d+\.")
_AVERAGED = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Checkpoint:
    """One network's weights, under the keys of its own state dict.

    Attributes:
        entry: Where in the file they were; empty for a bare state dict.
        about: What `jaxossl export` wrote beside them.
    """

    entry: str
    weights: Weights
    about: dict[str, Any]


def import_torch(purpose: str) -> Any:
    try:
        import torch
    except ImportError as error:
        raise InputError(
            f'{purpose} needs PyTorch. In jaxossl\'s folder, run: pip install ".[torch]"'
        ) from error
    return torch


def read_checkpoint(path: Path, entry: str | None = None) -> Checkpoint:
    """The network in `entry`; by default the EMA copy where there is one."""
    arrays, about = _read_safetensors(path) if _is_safetensors(path) else _read_pickle(path)
    arrays = {_WRAPPERS.sub("", key): array for key, array in arrays.items()}
    prefixes = {match[1].rstrip("."): match[1] for key in arrays if (match := _BLOCK.match(key))}
    if not prefixes:
        raise InputError(
            f"{path} holds no WideResNet or ResNet: it has no key like block1.layer.0.conv1.weight "
            f"or layer1.0.conv1.weight. Its keys: {some(arrays, 3) or 'none'}. "
            "See docs/pytorch.md."
        )
    if entry is None:
        entry, *rivals = [name for name in prefixes if _AVERAGED.search(name)] or prefixes
        if rivals:
            raise InputError(
                f"{path} holds several networks: {', '.join(prefixes)}. Choose one with --entry."
            )
    elif entry not in prefixes:
        raise unknown_name(f"entry of {path}", entry, (name or "''" for name in prefixes))
    chosen = prefixes.pop(entry)
    others = tuple(prefix for prefix in prefixes.values() if not chosen.startswith(prefix))
    weights = {
        key.removeprefix(chosen): array
        for key, array in arrays.items()
        if key.startswith((chosen, T2T_MATCHING)) and not key.startswith(others)
    }
    return Checkpoint(entry, weights, about)


def write_checkpoint(path: Path, weights: Weights, about: Mapping[str, Any]) -> None:
    if _is_safetensors(path):
        path.write_bytes(safetensors.numpy.save(weights, {ABOUT: json.dumps(about)}))
        return
    torch = import_torch("Any file type but .safetensors")
    state = {key: torch.from_numpy(array) for key, array in weights.items()}
    with path.open("wb") as file:  # given a path, torch refuses some names
        torch.save({"state_dict": state, ABOUT: about}, file)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _read_safetensors(path: Path) -> tuple[Weights, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            about = json.loads((file.metadata() or {}).get(ABOUT, "{}"))
            names = file.keys()
            return {key: file.get_tensor(key).astype(np.float32) for key in names}, about
    except (OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path} ({error}). Copy or save it again.") from error


class _Blank:
    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _read_pickle(path: Path) -> tuple[Weights, dict[str, Any]]:
    torch = import_torch("Any file type but .safetensors")

    def tensors(value: Any, key: str) -> Iterator[tuple[str, np.ndarray]]:
        if isinstance(value, torch.Tensor):
            yield key.removeprefix("."), value.detach().float().numpy()
        elif isinstance(value, Mapping):
            for name, item in value.items():
                yield from tensors(item, f"{key}.{name}")

    try:
        with torch.serialization.safe_globals([(_Blank, name) for name in BLANKED]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle raises many types
        refused = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it asks for {refused[1]}" if refused else type(error).__name__
        raise InputError(
            f"Cannot read {path} as weights alone ({cause}), and anything more could run code. "
            "If it is whole and you trust it, load it yourself and save only its state_dict()."
        ) from error
    about = content.get(ABOUT, {}) if isinstance(content, Mapping) else {}
    return dict(tensors(content, "")), about
