"""WAD's teacher: its second loss, its published optimiser, and its file."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxossl import augment, storage
from jaxossl.errors import InputError
from jaxossl.methods import optimizers
from jaxossl.methods.shared.contrastive import weigh_everything
from jaxossl.models.network import Model, Variables
from jaxossl.models.portable import portable_network
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Terms
from jaxossl.vectors import unit

FILE = "teacher.safetensors"
PROJECTION_SIZE, NEGATIVES, WARM_UP_EPOCHS = 128, 4096, 10

paper_view = partial(augment.contrastive, colours=augment.WAD_COLOURS)


def paper_optimizer(epochs: int) -> optimizers.Optimizer:
    """SGD that warms up to learning rate 1. A shorter run follows the same curve faster."""

    def schedule(progress: Array) -> Array:
        epoch = progress * epochs
        falling = optimizers.annealed((epoch - WARM_UP_EPOCHS) / epochs)
        return jnp.where(epoch <= WARM_UP_EPOCHS, 0.1 + 0.9 * epoch / WARM_UP_EPOCHS, falling)

    return optimizers.sgd(1.0, 1e-6, schedule, nesterov=False, decay_all=True)


def paper_scaling(variables: Variables, run: Round) -> Variables:
    """Feed the teacher (x − 0.5)/0.5."""
    half = np.full(run.task.image_shape[-1], 0.5, np.float32)
    return {**variables, "constants": {"scaling": {"mean": half, "std": half}}}


def bank_loss(
    z: Float[Array, "batch width"],
    rows: Int[Array, " batch"],
    bank: Float[Array, "images width"],
    negatives: Int[Array, " negatives"],
    temperature: float,
) -> Float[Array, ""]:
    """The appendix's Eq. 1: pick each image's own entry of the bank from among the `negatives`."""
    own = (z * bank[rows]).sum(axis=1, keepdims=True) / temperature
    others = jnp.where(rows[:, None] == negatives, -jnp.inf, z @ bank[negatives].T / temperature)
    return -jax.nn.log_softmax(jnp.concatenate([own, others], axis=1))[:, 0].mean()


def with_memory_bank(simclr: Stage, temperature: float) -> Stage:
    """The same stage under instance discrimination (Wu et al., 2018), with one view per image."""

    def begin(run: Round) -> None:
        weigh_everything(run)
        bank = run.rng.standard_normal((run.task.size, PROJECTION_SIZE), np.float32)
        run.memory["bank"] = unit(bank)

    def loss(net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        z = unit(net(batch["first"])[0]["projection"])
        rows, bank = batch.rows["first"], memory["bank"]
        negatives = jax.random.randint(batch.key, (min(NEGATIVES, len(bank)),), 0, len(bank))
        # A row drawn twice gets the mean of its views, so the order of the writes does not matter.
        same = rows[:, None] == rows
        seen = jax.lax.stop_gradient(same @ z / same.sum(axis=1, keepdims=True))
        written = bank.at[rows].set(unit(bank[rows] + seen))
        term = bank_loss(z, rows, bank, negatives, temperature)
        return {"contrastive": term}, {**memory, "bank": written}

    (stream,) = simclr.streams
    single = replace(stream, views={"first": stream.views["first"]})
    return replace(simclr, streams=(single,), begin=begin, loss=loss)


def as_file(teacher: Model, image_shape: tuple[int, ...]) -> dict[str, object]:
    """What `load` reads."""
    network = portable_network(teacher.network, teacher.variables, image_shape)
    return {"teacher": Model(network, teacher.variables), "image_shape": image_shape}


def load(name: str, task: Task) -> Model:
    """The teacher in a run folder or in its file, if it suits the task's images."""
    path = Path(name).expanduser()
    path = path / FILE if path.is_dir() else path
    remedy = f"Give the folder of a finished wad run, or its {FILE}."
    if not path.is_file():
        raise InputError(f"teacher is {name!r}, but there is no file {path}. {remedy}")
    stored = storage.load(path)
    if not (isinstance(stored, dict) and isinstance(stored.get("teacher"), Model)):
        raise InputError(f"{path} holds no teacher. {remedy}")
    if stored["image_shape"] != task.image_shape:
        raise InputError(
            f"The teacher in {path} takes images of shape {stored['image_shape']}, but these have "
            f"{task.image_shape}. Give its --image-size, or leave out teacher to train a new one."
        )
    return stored["teacher"]
