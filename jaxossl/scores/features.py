"""Small operations on feature vectors that scores and losses share."""

import jax
from jaxtyping import Array, Float


def unit(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    """`x` at length 1. A zero vector stays zero and has a finite gradient."""
    return x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-12)
