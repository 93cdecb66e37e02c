"""Small operations on feature vectors that scores and losses share."""

from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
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


def nearest(queries: np.ndarray, points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For unit vectors: 1 − cosine to each query's nearest points, in order, and their rows."""
    count, gaps, rows = min(count, len(points)), [], []
    for batch in np.array_split(queries, len(queries) // 512 + 1):
        among = 1 - batch @ points.T
        closest = np.argpartition(among, count - 1, axis=1)[:, :count]
        order = np.take_along_axis(among, closest, 1).argsort(axis=1)
        rows.append(np.take_along_axis(closest, order, 1))
        gaps.append(np.take_along_axis(among, rows[-1], 1))
    return np.concatenate(gaps), np.concatenate(rows)


def rows_among(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of `rows` are in `others` too, bit for bit."""
    # Comparing one column first spares hashing most of a large set.
    column = rows.var(axis=0).argmax()
    held = {row.tobytes() for row in others[np.isin(others[:, column], rows[:, column])]}
    return np.array([row.tobytes() in held for row in rows.astype(others.dtype)], bool)
