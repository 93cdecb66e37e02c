"""The network of a stage, and the variables that it starts from."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxossl.models.network import Model, Network, Variables
from jaxossl.training.rounds import Task
from jaxossl.training.stage import Stage

SCALING_SAMPLE_BYTES = 160 * 2**20  # 50,000 images of 32×32×3


def network_of(stage: Stage, task: Task) -> Network:
    return Network(stage.backbone or task.backbone, tuple(stage.heads.items()), stage.scaling)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _initialise(network: Network, shape: tuple[int, ...], seed: Any) -> Variables:
    # With JAX's default random generator, this would compile more slowly than the training step.
    return network.init(jax.random.key(seed, impl="unsafe_rbg"), jnp.zeros((1, *shape)))


def starting_variables(stage: Stage, task: Task, seed: int, previous: Model | None) -> Variables:
    """Random weights, overlaid with pretrained ones, then with what the stage inherits."""
    network = network_of(stage, task)
    fresh = _initialise(network, task.image_shape, np.uint32(seed))
    variables: dict[str, Any] = jax.tree.map(np.asarray, dict(fresh))
    if task.pretrained is not None and stage.backbone is None:
        for collection, values in task.pretrained.items():
            variables[collection]["scaling" if collection == "constants" else "backbone"] = values
    elif "constants" in variables and "scaling" in variables["constants"]:
        # A stage that trains on labels alone must not take its input statistics from the pool.
        labels_only = all(stream.source == "labeled" for stream in stage.streams)
        rows = task.labeled if labels_only else np.arange(task.size)
        stride = math.ceil(len(rows) * math.prod(task.image_shape) / SCALING_SAMPLE_BYTES)
        variables["constants"]["scaling"] = stage.scaling.fit(np.asarray(task.take(rows[::stride])))

    if previous is not None and stage.inherit and previous.network.backbone == network.backbone:
        shared = {"backbone"} | {
            name for name, _ in set(previous.network.heads) & set(network.heads)
        }
        if previous.network.scaling == network.scaling:
            shared.add("scaling")
        for collection, parts in variables.items():
            earlier = previous.variables.get(collection, {})
            parts.update({name: earlier[name] for name in shared if name in earlier})
    return variables
