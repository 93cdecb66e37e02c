"""Lipschitz constants of a whole model, with respect to pixels in [0, 1].

`model` is one of:

- what `jaxossl.fit` or `jaxossl.load` returns;
- your own Flax module with its weights: `network.bind(variables)`, `(network, variables)` or
  `Model(network, variables)`. An argument such as `train` or `deterministic` is set to evaluate;
- a function from a batch of images to their logits, except in `beta_emp`, which needs the weights.

A shape is that of one image, with no batch axis.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float

from jaxossl.errors import InputError
from jaxossl.models.heads import linear_classifier
from jaxossl.theory.bound import Bound
from jaxossl.theory.certify import certified_constant
from jaxossl.theory.chunks import compile_summary
from jaxossl.theory.constants import feature_beta, power_iteration
from jaxossl.theory.inputs import (
    batch_of_inputs,
    jaxossl_network,
    module_and_variables,
    output_function,
)
from jaxossl.theory.norms import diameter, spectral_norm


class BetaEmp(NamedTuple):
    """PAF's Eq. 1: log10 of the product of the layers' norms, and those norms by layer name."""

    log10: Float[Array, ""]
    layers: dict[str, Float[Array, ""]]


class LowerBounds(NamedTuple):
    """The largest Jacobian norm and the largest β(x) over some images."""

    lipschitz: float
    beta: float


def beta_emp(model: Any, *, steps: int | None = 1, seed: int = 0) -> BetaEmp:
    """PAF's estimate of β, over the backbone and the classifier. It bounds nothing, on either side.

    It is the product of the norms of all parameters named `kernel`, each reshaped to
    (outputs, rest). BatchNorm, pooling and residual sums do not enter.

    Args:
        model: A loaded model, `network.bind(variables)`, or a Flax network's variables alone.
        steps: Of power iteration for each kernel. None gives the exact norms.
        seed: Of the power iteration's random start.
    """
    if steps is not None and steps < 1:
        raise InputError(f"steps is {steps}. Give 1 or more, or None for the exact norms.")
    weights = flatten_dict(nn.unbox(dict(_classifying_params(model))))
    rng = np.random.default_rng(seed)
    layers = {}
    for (*path, kind), kernel in sorted(weights.items()):
        if kind == "kernel":
            matrix = kernel.reshape(-1, kernel.shape[-1]).T
            start = rng.normal(size=matrix.shape[1]).astype(matrix.dtype)
            layers["/".join(path) or kind] = _kernel_norm(matrix, start, steps)
    if not layers:
        raise InputError(
            "The model has no parameter named 'kernel', as Flax's Dense and Conv have, so beta_emp "
            "has nothing to multiply. Use lipschitz_bound, which does not depend on names."
        )
    return BetaEmp(jnp.log10(jnp.stack(list(layers.values()))).sum(), layers)


def head_weights(model: Any) -> Float[Array, "features classes"] | None:
    """The classifier's weights, or None unless it is known to be one linear layer on the features.

    Your own module does not say which layer is its classifier, so it gives None.
    """
    parts = jaxossl_network(model)
    if parts is None or linear_classifier(parts[0]) is None:
        return None
    return parts[1]["params"]["logits"]["kernel"]


def certified_lipschitz(model: Any, image_shape: Sequence[int], output: str = "logits") -> float:
    """An upper bound on the constant of the logits, or of another output such as "features".

    Args:
        model: A loaded model, `network.bind(variables)`, or a function from images to logits.
        image_shape: Of one image, with no batch axis.
        output: A key of the network's outputs, where it returns several.

    Raises:
        InputError: If the network holds an operation with no known constant, such as attention.
    """
    return certified_constant(output_function(model, output), image_shape)


def certified_beta(model: Any, image_shape: Sequence[int]) -> float:
    """An upper bound on β: β_φ·L(φ) for a linear classifier, and √2·L(f) for any other.

    The arguments are those of `certified_lipschitz`.
    """
    weights = head_weights(model)
    if weights is None:
        return math.sqrt(2) * certified_lipschitz(model, image_shape)
    return float(feature_beta(weights)) * certified_lipschitz(model, image_shape, "features")


def empirical_lipschitz(model: Any, images: np.ndarray) -> LowerBounds:
    """Lower bounds on L(f) and on β, from the Jacobians at `images` (uint8, or in [0, 1])."""

    def summarize(x: Array, outputs: Array, rows: Array) -> dict[str, Array]:
        return {"lipschitz": spectral_norm(rows), "beta": diameter(rows)}

    images = batch_of_inputs(images)
    table = compile_summary(output_function(model, "logits"), images.shape[1:], summarize)(images)
    return LowerBounds(**{name: float(column.max()) for name, column in table.items()})


def lipschitz_bound(model: Any, images: np.ndarray) -> Bound:
    """The empirical lower bound as `value`, and the certified one. L(f) lies between them.

    Args:
        model: A loaded model, `network.bind(variables)`, or a function from images to logits.
        images: A batch, as uint8 or as floats in [0, 1]. The lower bound is measured at them.

    Raises:
        InputError: If the network holds an operation with no known constant, such as attention.
            `empirical_lipschitz` still gives the lower bound.
    """
    images = batch_of_inputs(images)
    upper = certified_lipschitz(model, images.shape[1:])
    ends = jnp.array([empirical_lipschitz(model, images).lipschitz, upper])
    return Bound(ends[0], ends[1], ~jnp.isnan(ends).any())


@jax.jit(static_argnames="steps")
def _kernel_norm(matrix: Array, start: Array, steps: int | None) -> Array:
    return spectral_norm(matrix) if steps is None else power_iteration(matrix, start, steps)


def _classifying_params(model: Any) -> Mapping[str, Any]:
    """The parameters that the logits depend on, as far as the model says which those are."""
    if ours := jaxossl_network(model):
        return {name: ours[1]["params"].get(name, {}) for name in ("backbone", "logits")}
    if parts := module_and_variables(model):
        return parts[1]["params"]
    if isinstance(model, Mapping):
        return model.get("params", model)
    raise InputError(
        f"beta_emp reads a network's weights, which a {type(model).__name__} does not show. "
        "Pass a loaded model, `network.bind(variables)` or the variables alone."
    )
