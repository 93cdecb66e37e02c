"""What every bound returns."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float


class Bound(NamedTuple):
    """The claim `value <= bound`, up to rounding, wherever `valid` is true.

    Attributes:
        value: What was measured.
        bound: What the theory allows.
        valid: Whether the preconditions held. It never comes from comparing the two above.
    """

    value: Float[Array, "*batch"]
    bound: Float[Array, "*batch"]
    valid: Bool[Array, "*batch"]


def at_most(measured: Array, limit: ArrayLike) -> Array:
    """`measured <= limit` for a precondition that linear models meet with equality."""
    return measured <= limit * (1 + jnp.finfo(measured.dtype).eps ** 0.5)
