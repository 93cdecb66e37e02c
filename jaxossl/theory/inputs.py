"""What users may pass as a model, as a shape and as images, each brought to one form."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxossl.errors import InputError, cause
from jaxossl.models.network import Model, Network, Variables
from jaxossl.theory.jacobians import Function

# The arguments by which Flax modules are commonly put in evaluation mode.
_EVALUATION_MODE = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
}


def module_and_variables(model: Any) -> tuple[nn.Module, Variables] | None:
    """The Flax module in `model` and its variables, or None if it holds no module."""
    if isinstance(model, nn.Module):
        if model.scope is None:
            raise InputError(
                f"This {type(model).__name__} has no weights. Pass `network.bind(variables)`."
            )
        return model.unbind()
    match getattr(model, "model", model):  # a loaded model has a `Model` there
        case Model(network, variables) | (nn.Module() as network, Mapping() as variables):
            return network, variables if "params" in variables else {"params": variables}
    return None


def output_function(model: Any, name: str) -> Function:
    """From a batch of inputs to the output `name`, in evaluation mode and full precision."""
    if parts := module_and_variables(model):
        network, variables = parts
        accepted = inspect.signature(network.__call__).parameters
        mode: Any = {key: value for key, value in _EVALUATION_MODE.items() if key in accepted}

        def forward(x: Array) -> Any:
            return network.apply(variables, x, **mode)

    elif callable(model):
        forward = model
    else:
        raise InputError(
            f"The model is a {type(model).__name__}, which cannot be run. Pass a loaded model, "
            "`network.bind(variables)`, or a function from a batch of images to their logits."
        )

    def function(x: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            outputs = forward(x)
        named = outputs if isinstance(outputs, Mapping) else {"logits": outputs}
        if name not in named:
            raise InputError(
                f"The network has no output {name!r}, only {', '.join(map(repr, named))}. "
                "Pass a function that returns the output that you want."
            )
        return named[name]

    return function


def jaxossl_network(model: Any) -> tuple[Network, Variables] | None:
    """The same as `module_and_variables`, but only where the module is jaxossl's `Network`."""
    match module_and_variables(model):
        case Network() as network, variables:
            return network, variables
    return None


def one_input(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of one input. An image has three axes, so the first of four is a batch axis."""
    if np.ndim(shape) != 1 or np.asarray(shape).dtype.kind not in "iu" or min(shape) < 1:
        raise InputError(
            f"{shape!r:.60} is not the shape of an input. Pass one such as (32, 32, 3), for "
            "(height, width, channels)."
        )
    sizes = tuple(map(int, shape))
    return sizes[1:] if len(sizes) == 4 else sizes


def batch_of_inputs(images: Any) -> np.ndarray:
    """`images` as a NumPy array of one input or more. A memory map is not read."""
    images = np.asarray(images)
    if images.ndim not in (2, 4) or not len(images):
        raise InputError(
            f"images have shape {images.shape}. Pass one image or more, as (images, height, "
            "width, channels), or vectors as (images, width)."
        )
    if images.dtype != np.uint8 and not jnp.issubdtype(images.dtype, jnp.floating):
        raise InputError(f"images are {images.dtype}. Pass uint8, or floats in [0, 1].")
    return images


def output_shape(function: Function, batch: ArrayLike) -> tuple[int, ...]:
    """The shape of `function`'s output, found without computing. It explains any failure."""
    try:
        # The lambda keeps JAX from hashing a function that holds arrays.
        output = jax.eval_shape(lambda x: function(x), batch)
    except InputError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"The network cannot run on a batch of shape {np.shape(batch)} ({cause(error)}). Check "
            "the shape, and that the variables are complete, with their `batch_stats`. For a "
            "network with arguments of its own, pass a function such as "
            "`lambda x: network.apply(variables, x, train=False)`."
        ) from error
    if not isinstance(output, jax.ShapeDtypeStruct):
        raise InputError(
            f"The network returns a {type(output).__name__}, not one array. Pass a function that "
            "returns only the logits."
        )
    return output.shape
