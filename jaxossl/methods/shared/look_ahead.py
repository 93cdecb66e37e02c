"""A small meta network that learns by looking one update ahead, as in DS3L and OpenLDN.

It shapes the main loss. Its own gradient comes from asking how the labeled loss would change after
one plain gradient step on that loss. Its state is the memory's entry "meta".
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxossl.models.network import Variables
from jaxossl.training.rounds import Memory
from jaxossl.training.stage import Net, Terms

HIDDEN = 100
TRIAL_LEARNING_RATE = 1e-3  # of the trial step


def first_meta_state(rng: np.random.Generator, *widths: int) -> dict[str, Any]:
    """Weights for inputs of these `widths`, drawn as PyTorch would, and Adam's moments."""

    def uniform(inputs: int, *shape: int) -> np.ndarray:
        return (rng.uniform(-1, 1, shape) / np.sqrt(inputs)).astype(np.float32)

    params = {
        "hidden": tuple(uniform(sum(widths), width, HIDDEN) for width in widths),
        "hidden_bias": uniform(sum(widths), HIDDEN),
        "out": uniform(HIDDEN, HIDDEN),
        "out_bias": uniform(HIDDEN, 1),
    }
    zeros = jax.tree.map(np.zeros_like, params)
    return {"params": params, "mean": zeros, "variance": zeros}


def meta_network(params: Variables, *inputs: Float[Array, "... width"]) -> Float[Array, "..."]:
    """Dense, ReLU, dense, sigmoid on the joined `inputs`, whose leading axes broadcast."""
    hidden = sum(x @ kernel for x, kernel in zip(inputs, params["hidden"], strict=True))
    hidden = jax.nn.relu(hidden + params["hidden_bias"])
    return jax.nn.sigmoid(hidden @ params["out"] + params["out_bias"])


def meta_gradient(
    net: Net,
    meta: Variables,
    objective: Callable[[Net, Variables], Terms],
    labeled_loss: Callable[[Net], Array],
) -> Variables:
    """∇_φ labeled_loss(θ − η ∇_θ objective(θ, φ)), where η is the trial step's learning rate.

    θ are the parameters of `net`, and φ is `meta`. No pass moves `net`'s BatchNorm statistics.
    """

    def total(params: Variables, meta: Variables) -> Array:
        return sum(objective(replace(net, params=params), meta).values(), jnp.zeros(()))

    def loss_ahead(meta: Variables) -> Array:
        gradient = jax.grad(total)(net.params, meta)
        ahead = jax.tree.map(lambda p, g: p - TRIAL_LEARNING_RATE * g, net.params, gradient)
        return labeled_loss(replace(net, params=ahead))

    return jax.grad(loss_ahead)(meta)


def meta_step(memory: Memory, gradient: Variables, learning_rate: float, step: Array) -> Memory:
    """The memory after one Adam step on the meta network."""
    meta = memory["meta"]
    moments = optax.ScaleByAdamState(step, meta["mean"], meta["variance"])
    direction, moments = optax.scale_by_adam().update(gradient, moments)
    params = jax.tree.map(lambda p, d: p - learning_rate * d, meta["params"], direction)
    return {**memory, "meta": {"params": params, "mean": moments.mu, "variance": moments.nu}}
