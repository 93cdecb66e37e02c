"""l2 norms whose gradients are finite at 0, and whose squares do not underflow."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def root(square: Array) -> Array:
    """The square root, with gradient 0 at 0. Negative rounding errors give 0; NaN stays NaN."""
    vanishes = square <= 0
    return jnp.where(vanishes, 0, jnp.sqrt(jnp.where(vanishes, 1, square)))


def norm(vectors: Array, batch_axes: int = -1) -> Array:
    """The norm over all axes after the first `batch_axes`; by default over the last axis."""
    flat = vectors.reshape(*vectors.shape[:batch_axes], 1, -1)
    unit, scale = _rescaled(flat)
    return scale * root(jnp.sum(unit**2, axis=(-2, -1)))


def spectral_norm(matrix: Float[Array, "*batch rows columns"]) -> Float[Array, "*batch"]:
    """The top singular value, from the smaller Gram matrix."""
    unit, scale = _rescaled(matrix if matrix.shape[-2] <= matrix.shape[-1] else matrix.mT)
    return scale * root(jnp.linalg.eigvalsh(_gram(unit))[..., -1])


def diameter(rows: Float[Array, "*batch rows columns"]) -> Float[Array, "*batch"]:
    """The largest distance between two rows, without forming every difference."""
    # Measured from one of the rows, no length exceeds the answer, so nothing large cancels.
    unit, scale = _rescaled(rows - rows[..., :1, :])
    gram = _gram(unit)
    squares = jnp.diagonal(gram, axis1=-2, axis2=-1)
    distances = squares[..., :, None] + squares[..., None, :] - 2 * gram
    return scale * root(distances.max(axis=(-2, -1)))


def _gram(rows: Array) -> Array:
    return jnp.matmul(rows, rows.mT, precision="highest")


def _rescaled(matrix: Array) -> tuple[Array, Array]:
    # At a margin of 45 the confidence gradient is near 1e-20, whose square is 0 in float32.
    largest = jax.lax.stop_gradient(jnp.abs(matrix).max(axis=(-2, -1)))
    scale = jnp.where(largest > 0, largest, 1)
    return matrix / scale[..., None, None], scale
