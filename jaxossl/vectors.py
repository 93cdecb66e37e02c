"""Small operations on feature vectors that scores and losses share."""

from typing import Any, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

X = TypeVar("X", bound=Any)  # a NumPy or a JAX array, and then the same kind
ANY_LENGTH = 1e-30  # the floor for a user's embeddings, which may be tiny and are not trained


def unit(x: X, floor: float = 1e-12) -> X:
    """Vectors at length 1. With `floor` added to its square, zero stays zero and has a gradient."""
    return x / ((x * x).sum(axis=-1, keepdims=True) + floor) ** 0.5


def cosines(
    queries: Float[ArrayLike, "queries width"], others: Float[ArrayLike, "others width"]
) -> Float[Array, "queries others"]:
    return jnp.matmul(unit(jnp.asarray(queries)), unit(jnp.asarray(others)).T, precision="highest")
