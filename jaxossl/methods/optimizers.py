"""Optimisers and schedules. A schedule maps a stage's progress, 0 to 1, to a factor on the rate."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxossl import runtime
from jaxossl.training.stage import Optimizer

Schedule = Callable[[Array], Any]
HEAD_RATE = 2e-3  # of new heads on a pretrained backbone
SMALL_MATRIX = (1152, 128)  # a 3×3 kernel of 128 channels


def constant(progress: Array) -> float:
    return 1.0


def cosine(progress: Array) -> Array:
    """FixMatch's cosine, which ends at a fifth of the rate."""
    return jnp.cos(7 * jnp.pi / 16 * progress)


def annealed(progress: Array) -> Array:
    return (1 + jnp.cos(jnp.pi * progress)) / 2


def triangle(progress: Array) -> Array:
    """A short warm-up, then linear decay to zero."""
    return jnp.minimum(0.1 + progress / 0.02, 1 - progress)


def rate_at(rate: float, schedule: Schedule, steps: Array) -> optax.Schedule:
    return lambda count: rate * schedule(count / steps)


def weights_only(params: Any) -> Any:
    """True but for biases and BatchNorm parameters."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def sgd(
    rate: float = 0.03,
    weight_decay: float = 5e-4,
    schedule: Schedule = cosine,
    nesterov: bool = True,
    decay_all: bool = False,
) -> Optimizer:
    """SGD at momentum 0.9 as in PyTorch. The defaults are the field's standard recipe."""
    return lambda steps: optax.chain(
        optax.add_decayed_weights(weight_decay, None if decay_all else weights_only),
        optax.sgd(rate_at(rate, schedule, steps), momentum=0.9, nesterov=nesterov),
    )


def adam(rate: float, schedule: Schedule = constant) -> Optimizer:
    return lambda steps: optax.adam(rate_at(rate, schedule, steps))


def fine_tuning(backbone_rate: float) -> Optimizer:
    """AdamW with clipping, gentle on a pretrained backbone and quick on the new heads."""

    def build(steps: Array) -> optax.GradientTransformation:
        def adamw(rate: float) -> optax.GradientTransformation:
            return optax.adamw(rate_at(rate, triangle, steps), weight_decay=0.05, mask=weights_only)

        groups = optax.partition(
            {True: adamw(backbone_rate), False: adamw(HEAD_RATE)},
            lambda params: {name: name == "backbone" for name in params},
        )
        return optax.chain(optax.clip_by_global_norm(1.0), groups)

    return build


def muon(rate: float = 0.02) -> Optimizer:
    """Muon on convolution kernels, each held at Frobenius norm √out; AdamW on the rest."""

    def build(steps: Array) -> optax.GradientTransformation:
        kernels = optax.chain(
            optax.trace(0.9, nesterov=True),
            optax.stateless(_orthogonalise_kernels),
            optax.scale_by_learning_rate(rate_at(rate, triangle, steps)),
            optax.stateless(_from_fixed_norm),
        )
        rest = optax.adamw(rate_at(3e-3, triangle, steps), b2=0.99, weight_decay=0.1)
        return optax.partition(
            {True: kernels, False: rest}, lambda params: jax.tree.map(lambda p: p.ndim == 4, params)
        )

    return build


def _orthogonalise_kernels(updates: Any, params: Any) -> Any:
    leaves, structure = jax.tree.flatten(updates)
    for indices, matrices in _batches(leaves):
        for index, matrix in zip(indices, orthogonalise(matrices), strict=True):
            rows, columns = _matrix_shape(leaves[index])
            leaves[index] = matrix[:rows, :columns].reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, leaves)


def _from_fixed_norm(updates: Any, params: Any) -> Any:
    (leaves, structure), kernels = jax.tree.flatten(updates), jax.tree.leaves(params)
    for indices, matrices in _batches(kernels):
        outputs = jnp.array([kernels[index].shape[-1] for index in indices])
        scales = jnp.sqrt(outputs / (jnp.square(matrices).sum(axis=(1, 2)) + 1e-12))
        for index, scale in zip(indices, scales, strict=True):
            leaves[index] += kernels[index] * (scale - 1)
    return jax.tree.unflatten(structure, leaves)


def _batches(kernels: list[Array]) -> Iterator[tuple[list[int], Array]]:
    """The kernels as batches of matrices, each with its members' places in `kernels`.

    A GPU takes longer to launch a small product than to compute it. There, all small matrices are
    padded into one batch: zeros change neither a norm nor a singular value.
    """
    shapes, members = np.array([_matrix_shape(kernel) for kernel in kernels]), defaultdict(list)
    for index, shape in enumerate(shapes):
        is_small = not runtime.on_cpu() and (shape <= SMALL_MATRIX).all()
        members[SMALL_MATRIX if is_small else tuple(shape)].append(index)
    for indices in members.values():
        room = shapes[indices].max(axis=0) - shapes
        padded = [
            jnp.pad(kernels[index].reshape(shapes[index]), [(0, extra) for extra in room[index]])
            for index in indices
        ]
        yield indices, jnp.stack(padded)


def _matrix_shape(kernel: Array) -> tuple[int, int]:
    return kernel.size // kernel.shape[-1], kernel.shape[-1]


def orthogonalise(matrices: Float[Array, "batch rows columns"]) -> Array:
    """Push every singular value towards 1 by four Newton-Schulz steps (Jordan et al., 2024)."""
    if matrices.shape[1] < matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True) + 1e-7)
    if not runtime.on_cpu():  # on a CPU, bfloat16 saves little and raises the training loss
        x = x.astype(runtime.training_dtype())
    for _ in range(4):
        gram = x.mT @ x
        x = 3.4445 * x + x @ (-4.7750 * gram + 2.0315 * gram @ gram)
    return x.astype(matrices.dtype)


def restarting(optimizer: Optimizer, rounds: int) -> Optimizer:
    """`optimizer`, begun afresh at the start of each of the stage's `rounds`."""

    def build(steps: Array) -> optax.GradientTransformation:
        inner = optimizer(steps)

        def update(gradients: optax.Updates, state: tuple, params: optax.Params) -> tuple:
            step, kept = state
            fresh = (step == steps * jnp.arange(rounds) // rounds).any()
            kept = optax.tree.where(fresh, inner.init(params), kept)
            updates, kept = inner.update(gradients, kept, params)
            return updates, (step + 1, kept)

        return optax.GradientTransformation(lambda p: (jnp.zeros((), int), inner.init(p)), update)

    return build


def stepped(factor: float, at: tuple[float, ...]) -> Schedule:
    """Multiplies the rate by `factor` at each of these points of the stage."""
    return lambda progress: factor ** (progress >= jnp.asarray(at)).sum()


def lars(rate: float, weight_decay: float = 1e-6) -> Optimizer:
    """SimCLR's optimiser: a warm-up over the first hundredth, then a cosine down to zero."""

    def schedule(progress: Array) -> Array:
        return jnp.minimum(0.1 + 0.9 * progress / 0.01, annealed(progress))

    return lambda steps: optax.lars(rate_at(rate, schedule, steps), weight_decay)
