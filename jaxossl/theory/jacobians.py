"""Derivatives of a network with respect to its input, for each sample.

A `function` maps inputs `(*batch, *input)` to outputs `(*batch, outputs)` and treats the samples
independently, as a network in evaluation mode does. The batch axes are read from its output.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxossl.scores.confidence import max_softmax_score
from jaxossl.theory.norms import diameter, spectral_norm

Function = Callable[[Array], Array]


def value_and_rows(
    function: Function, x: Array, directions: Float[Array, "rows outputs"] | None = None
) -> tuple[Float[Array, "*batch outputs"], Float[Array, "*batch rows inputs"]]:
    """The outputs, and `directions` times each flattened Jacobian (all its rows by default)."""
    # Samples are independent, so one backward pass gives the same row of all their Jacobians.
    outputs, pull_back = jax.vjp(function, x)
    if directions is None:
        directions = jnp.eye(outputs.shape[-1])

    def row(direction: Array) -> Array:
        (gradient,) = pull_back(jnp.broadcast_to(direction, outputs.shape))
        return gradient.reshape(*outputs.shape[:-1], -1)

    return outputs, jax.vmap(row, out_axes=-2)(directions.astype(outputs.dtype))


def jacobian(function: Function, x: Array) -> Array:
    """Each sample's Jacobian, of shape `(*batch, outputs, *input)`."""
    outputs, rows = value_and_rows(function, x)
    return rows.reshape(*outputs.shape, *x.shape[outputs.ndim - 1 :])


def jacobian_norm(function: Function, x: Array) -> Float[Array, "*batch"]:
    """The spectral norm of each sample's Jacobian: the local Lipschitz constant."""
    return spectral_norm(value_and_rows(function, x)[1])


def local_beta(logits: Function, x: Array) -> Float[Array, "*batch"]:
    """β(x), the largest norm of ∇(f_i − f_k) over pairs of classes."""
    return diameter(value_and_rows(logits, x)[1])


def confidence_gap(logits: Float[Array, "*batch classes"]) -> Float[Array, "*batch"]:
    """1 − s, where s is the top probability. In float32, s itself is 1 above a margin of 17."""
    return jax.nn.sigmoid(max_softmax_score(logits))


def confidence_gradient(logits: Function, x: Array) -> Array:
    """∇s for each sample, shaped like `x`. It costs one backward pass."""
    return jax.grad(lambda inputs: -confidence_gap(logits(inputs)).sum())(x)
