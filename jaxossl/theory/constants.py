"""Lipschitz constants of single layers: section 5.1 of WAD's appendix, corrected."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxossl.errors import unknown_name
from jaxossl.theory.norms import diameter, norm, spectral_norm


def softmax_lipschitz(classes: int, *, printed: bool = False) -> float:
    """1/2, for two classes or more. WAD's Lemma 1 has √(K − 1)/K, too small from K = 3 on."""
    return math.sqrt(classes - 1) / classes if printed or classes == 1 else 0.5


def softmax_jacobian_norm(logits: Float[Array, "*batch classes"]) -> Float[Array, "*batch"]:
    """The softmax's local constant: the top eigenvalue of diag p − ppᵀ."""
    p = jax.nn.softmax(logits)
    diagonal = jnp.eye(p.shape[-1], dtype=bool)
    products = jnp.where(diagonal, 0, p[..., :, None] * p[..., None, :])
    # Rows sum to 0, which gives the diagonal without the cancellation in p − p².
    return spectral_norm(jnp.where(diagonal, products.sum(axis=-1, keepdims=True), -products))


def loss_lipschitz(logits_constant: float, loss: str = "l2") -> float:
    """λ, the constant of a loss at a fixed label, from L(f). It replaces WAD's Lemma 4."""
    factors = {"l2": softmax_lipschitz(2), "cross_entropy": math.sqrt(2)}
    if loss not in factors:
        raise unknown_name("loss", loss, factors)
    return factors[loss] * logits_constant


def feature_beta(head_weights: Float[ArrayLike, "features classes"]) -> Float[Array, ""]:
    """β on features, exactly: the largest distance between two classes' weight vectors."""
    return diameter(jnp.asarray(head_weights).T)


def power_iteration(
    matrix: Float[Array, "rows columns"], start: Float[Array, " columns"], steps: int = 1
) -> Float[Array, ""]:
    """An estimate of the top singular value. It errs low."""

    def times_unit(factor: Array, vector: Array) -> Array:
        length = norm(vector)
        return jnp.matmul(factor, vector / jnp.where(length > 0, length, 1), precision="highest")

    def step(_: int, vector: Array) -> Array:
        return times_unit(matrix.T, times_unit(matrix, vector))

    return norm(jax.lax.fori_loop(0, steps, step, start))


def convolution_lipschitz(
    kernel: Float[ArrayLike, "height width inputs outputs"],
    size: Sequence[int],
    strides: Sequence[int] = (1, 1),
) -> float:
    """An upper bound for a zero-padded convolution of images of that height and width.

    It is the smaller of two, computed in float64 on the host.
    """
    weights = np.asarray(kernel, np.float64)
    window = weights.shape[:2]
    by_patches = window_overlap(window, strides) * _top_singular_value(
        weights.reshape(-1, weights.shape[-1])
    )
    if window == (1, 1):
        return by_patches
    # On a grid of n + k − 1 nothing wraps round, so the circular convolution contains this one.
    grid = [n + k - 1 for n, k in zip(size, window, strict=True)]
    by_frequency = max(
        _top_singular_value(np.fft.fft(column, grid[0], axis=0))
        for column in np.fft.rfft(weights, grid[1], axis=1).swapaxes(0, 1)
    )
    return min(by_patches, by_frequency)


def window_overlap(window: Sequence[int], strides: Sequence[int]) -> float:
    """√(the most windows that share a pixel), which is the constant of max pooling."""
    return math.sqrt(math.prod(math.ceil(k / t) for k, t in zip(window, strides, strict=True)))


def _top_singular_value(matrices: np.ndarray) -> float:
    return float(np.linalg.svd(matrices, compute_uv=False).max())
