"""Muon (Jordan et al., 2024) for convolution kernels, each of which is held at a fixed norm.

Optax has a Muon too, but it orthogonalises each kernel on its own, and this one takes them in
batches. Compiled for an H100, an update of WRN-28-2 is 65 GPU launches here and 500 with Optax's,
while the whole of a sieve step is about 400. On a CPU both take about 24 ms. benchmarks/muon.py
makes the comparison.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxossl import runtime

MOMENTUM, NEWTON_SCHULZ_STEPS = 0.9, 4
SMALL_MATRIX = (1152, 128)  # a 3×3 kernel of 128 channels


def muon_for_kernels(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """Rescale each kernel to Frobenius norm √out, and step along its orthogonalised momentum."""
    return optax.chain(
        optax.trace(MOMENTUM, nesterov=True),
        optax.stateless(_orthogonalise_kernels),
        optax.scale_by_learning_rate(learning_rate),
        optax.stateless(add_rescaling),
    )


def orthogonalise(matrices: Float[Array, "batch rows columns"]) -> Array:
    """Push every singular value towards 1, by Newton-Schulz steps."""
    if matrices.shape[1] < matrices.shape[2]:  # so that the Gram matrix is the smaller one
        return orthogonalise(matrices.mT).mT
    x = matrices / (jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True) + 1e-7)
    if not runtime.on_cpu():  # on a CPU, bfloat16 saves little and raises the training loss
        x = x.astype(runtime.training_dtype())
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x
        x = 3.4445 * x + x @ (-4.7750 * gram + 2.0315 * gram @ gram)
    return x.astype(matrices.dtype)


def add_rescaling(updates: Any, params: Any) -> Any:
    """Add to each update the change that brings its kernel back to Frobenius norm √out."""
    (leaves, structure), kernels = jax.tree.flatten(updates), jax.tree.leaves(params)
    for indices, matrices in _batches(kernels):
        channels = jnp.array([kernels[index].shape[-1] for index in indices])
        scales = jnp.sqrt(channels / (jnp.square(matrices).sum(axis=(1, 2)) + 1e-12))
        for index, scale in zip(indices, scales, strict=True):
            leaves[index] += kernels[index] * (scale - 1)
    return jax.tree.unflatten(structure, leaves)


def _orthogonalise_kernels(updates: Any, params: Any) -> Any:
    leaves, structure = jax.tree.flatten(updates)
    for indices, matrices in _batches(leaves):
        for index, matrix in zip(indices, orthogonalise(matrices), strict=True):
            rows, columns = _matrix_shape(leaves[index])
            leaves[index] = matrix[:rows, :columns].reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, leaves)


def _batches(kernels: list[Array]) -> Iterator[tuple[list[int], Array]]:
    """The kernels as batches of matrices. Each batch comes with its members' indices in `kernels`.

    Matrices of one shape share a batch. A GPU takes longer to launch a small product than to
    compute it, so there all small matrices are padded into one batch. The zeros change neither a
    norm nor a singular value.
    """
    shapes, members = np.array([_matrix_shape(kernel) for kernel in kernels]), defaultdict(list)
    for index, shape in enumerate(shapes):
        is_small = not runtime.on_cpu() and (shape <= SMALL_MATRIX).all()
        members[SMALL_MATRIX if is_small else tuple(shape)].append(index)
    for indices in members.values():
        padding = shapes[indices].max(axis=0) - shapes
        padded = [
            jnp.pad(kernels[index].reshape(shapes[index]), [(0, extra) for extra in padding[index]])
            for index in indices
        ]
        yield indices, jnp.stack(padded)


def _matrix_shape(kernel: Array) -> tuple[int, int]:
    return kernel.size // kernel.shape[-1], kernel.shape[-1]
