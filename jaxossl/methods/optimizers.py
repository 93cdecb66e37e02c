"""Optimisers for a `Stage`, and learning-rate schedules.

An optimiser's `rate` is its peak learning rate. A schedule maps a stage's progress, from 0 to 1, to
a factor on that rate, so it fits a run of any length.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxossl.methods.muon import muon_for_kernels
from jaxossl.training.stage import Optimizer

Schedule = Callable[[Array], Any]
HEAD_LEARNING_RATE = 2e-3  # of new heads on a pretrained backbone


def constant(progress: Array) -> float:
    """The same learning rate throughout."""
    return 1.0


def cosine(progress: Array) -> Array:
    """FixMatch's cosine decay, which ends at a fifth of the learning rate."""
    return jnp.cos(7 * jnp.pi / 16 * progress)


def annealed(progress: Array) -> Array:
    """Cosine annealing down to zero."""
    return (1 + jnp.cos(jnp.pi * progress)) / 2


def triangle(progress: Array) -> Array:
    """A short warm-up, then linear decay to zero."""
    return jnp.minimum(0.1 + progress / 0.02, 1 - progress)


def stepped(factor: float, at: tuple[float, ...]) -> Schedule:
    """Multiplies the learning rate by `factor` at each of these points of the stage."""
    return lambda progress: factor ** (progress >= jnp.asarray(at)).sum()


def sgd(
    rate: float = 0.03,
    weight_decay: float = 5e-4,
    schedule: Schedule = cosine,
    nesterov: bool = True,
    decay_all: bool = False,
) -> Optimizer:
    """SGD with momentum 0.9, as in PyTorch. The defaults are FixMatch's recipe.

    Biases and BatchNorm parameters get weight decay only with `decay_all`.
    """
    return lambda steps: optax.chain(
        optax.add_decayed_weights(weight_decay, None if decay_all else _is_weight),
        optax.sgd(_learning_rate(rate, schedule, steps), momentum=0.9, nesterov=nesterov),
    )


def adam(rate: float, schedule: Schedule = constant) -> Optimizer:
    """Adam with Optax's defaults."""
    return lambda steps: optax.adam(_learning_rate(rate, schedule, steps))


def lars(rate: float, weight_decay: float = 1e-6) -> Optimizer:
    """SimCLR's optimiser: a warm-up over the first hundredth, then cosine annealing."""

    def schedule(progress: Array) -> Array:
        return jnp.minimum(0.1 + 0.9 * progress / 0.01, annealed(progress))

    return lambda steps: optax.lars(_learning_rate(rate, schedule, steps), weight_decay)


def muon(rate: float = 0.02) -> Optimizer:
    """Muon on convolution kernels, each held at Frobenius norm √out, and AdamW on the rest."""

    def build(steps: Array) -> optax.GradientTransformation:
        kernels = muon_for_kernels(_learning_rate(rate, triangle, steps))
        rest = optax.adamw(_learning_rate(3e-3, triangle, steps), b2=0.99, weight_decay=0.1)
        return optax.partition(
            {True: kernels, False: rest}, lambda params: jax.tree.map(lambda p: p.ndim == 4, params)
        )

    return build


def fine_tuning(backbone_rate: float) -> Optimizer:
    """AdamW with gradient clipping, slow on a pretrained backbone and fast on the new heads."""

    def build(steps: Array) -> optax.GradientTransformation:
        def adamw(rate: float) -> optax.GradientTransformation:
            learning_rate = _learning_rate(rate, triangle, steps)
            return optax.adamw(learning_rate, weight_decay=0.05, mask=_is_weight)

        groups = optax.partition(
            {True: adamw(backbone_rate), False: adamw(HEAD_LEARNING_RATE)},
            lambda params: {name: name == "backbone" for name in params},
        )
        return optax.chain(optax.clip_by_global_norm(1.0), groups)

    return build


def restarting(optimizer: Optimizer, rounds: int) -> Optimizer:
    """`optimizer`, with its state reset at the start of each of the stage's `rounds`."""

    def build(steps: Array) -> optax.GradientTransformation:
        inner = optimizer(steps)

        def update(gradients: optax.Updates, state: tuple, params: optax.Params) -> tuple:
            step, inner_state = state
            starts_round = (step == steps * jnp.arange(rounds) // rounds).any()
            inner_state = optax.tree.where(starts_round, inner.init(params), inner_state)
            updates, inner_state = inner.update(gradients, inner_state, params)
            return updates, (step + 1, inner_state)

        return optax.GradientTransformation(lambda p: (jnp.zeros((), int), inner.init(p)), update)

    return build


def _learning_rate(peak: float, schedule: Schedule, steps: Array) -> optax.Schedule:
    return lambda count: peak * schedule(count / steps)


def _is_weight(params: Any) -> Any:
    """False for biases and BatchNorm parameters."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)
