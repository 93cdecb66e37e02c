"""Our variables under PyTorch's names and in its layouts, in both directions."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxossl.errors import InputError
from jaxossl.models.network import Network, Variables

Weights = dict[str, np.ndarray]
Renames = Mapping[str, str]  # patterns in our dotted module paths, and PyTorch's text for them

BACKBONE = {
    r"^backbone\.": "",
    r"^block(\d)_(\d+)": r"block\1.layer.\2",
    r"\.shortcut$": ".convShortcut",
    r"(layer\d|downsample)_(\d+)": r"\1.\2",
}
LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
LEARNED = ("params", "batch_stats")
DISCARDED = ("block2.layer.0.bn1", "block3.layer.0.bn1")  # A and B compute these and drop them


def torch_key(path: tuple[str, ...], renames: Renames) -> str:
    """The state dict's key for a path such as ("params", "backbone", "conv1", "kernel")."""
    module = ".".join(path[1:-1])
    for pattern, replacement in {**BACKBONE, **renames}.items():
        module = re.sub(pattern, replacement, module)
    return f"{module}.{LEAVES.get(path[-1], path[-1])}"


def _in_torch_layout(array: np.ndarray) -> np.ndarray:
    return array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T


def to_torch(variables: Variables, renames: Renames) -> Weights:
    """The parameters and BatchNorm statistics as a state dict."""
    return {
        torch_key(path, renames): np.array(_in_torch_layout(np.asarray(array)), order="C")
        for path, array in flatten_dict(variables).items()
        if path[0] in LEARNED
    }


def from_torch(
    weights: Weights, network: Network, shape: tuple[int, ...], renames: Renames, expected: str
) -> tuple[dict[str, Any], list[str]]:
    """The parameters and statistics of `network`, and the keys that were not used.

    `expected` names the network in errors.
    """
    images = jax.ShapeDtypeStruct((1, *shape), np.float32)
    shapes = flatten_dict(jax.eval_shape(network.init, jax.random.key(0), images))
    variables, left = {}, dict(weights)
    for path in (path for path in shapes if path[0] in LEARNED):
        key = torch_key(path, renames)
        needed = _in_torch_layout(np.empty(shapes[path].shape, bool)).shape
        array = left.pop(key, None)
        if array is None:
            raise InputError(f"The key {key} is missing, which {expected} needs.")
        if array.shape != needed:
            raise InputError(f"{key} has shape {array.shape}, but {expected} needs {needed}.")
        if not np.isfinite(array).all():
            raise InputError(f"{key} holds NaN or infinity.")
        ours = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        variables[path] = np.array(ours, np.float32, order="C")
    return unflatten_dict(variables), [key for key in left if "num_batches_tracked" not in key]
