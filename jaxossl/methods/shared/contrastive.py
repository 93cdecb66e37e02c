"""The contrastive loss between two views of each image, and SimCLR (Chen et al., 2020)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxossl.augment import View, contrastive
from jaxossl.methods.optimizers import lars
from jaxossl.models.heads import Mlp
from jaxossl.training.rounds import Memory, Round
from jaxossl.training.stage import Batch, Net, Optimizer, Stage, Stream, Terms
from jaxossl.vectors import unit

PRETRAINING_STEPS = 49_000  # 1,000 epochs of CIFAR


def two_view_loss(
    first: Float[Array, "batch width"],
    second: Float[Array, "batch width"],
    temperature: float,
    pairs: Float[Array, "batch batch"] | None = None,
) -> Float[Array, ""]:
    """The mean over all views a of −Σ_b M_ab log softmax_b(cos(a, b)/τ) / Σ_b M_ab, for b ≠ a.

    Args:
        first, second: Two projections of each image, of any length.
        pairs: M, how far two images count as a positive pair; its diagonal is 1. It carries no
            gradient. The default is the identity, which gives SimCLR's NT-Xent.
    """
    z = unit(jnp.concatenate([first, second]))
    others = ~jnp.eye(len(z), dtype=bool)
    logits = z @ z.T / temperature
    minus_log_p = jax.nn.logsumexp(logits, axis=1, where=others, keepdims=True) - logits
    pairs = jnp.eye(len(first)) if pairs is None else jax.lax.stop_gradient(pairs)
    weights = jnp.tile(pairs, (2, 2)) * others
    return ((weights * minus_log_p).sum(axis=1) / weights.sum(axis=1)).mean()


def simclr_stage(
    *,
    name: str = "pretraining",
    share: float,
    batch_size: int,
    view: View,
    temperature: float = 0.5,
    projection_size: int = 128,
    optimizer: Optimizer,
    backbone: nn.Module | None = None,
) -> Stage:
    """NT-Xent on the head "projection", over labeled and pool images alike."""

    def loss(net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        first, second = (out["projection"] for out in net(batch["first"], batch["second"]))
        return {"contrastive": two_view_loss(first, second, temperature)}, memory

    return Stage(
        name=name,
        share=share,
        streams=(Stream("everything", batch_size, {"first": view, "second": view}),),
        heads={"projection": Mlp(projection_size)},
        loss=loss,
        optimizer=optimizer,
        backbone=backbone,
        average=0,
        begin=weigh_everything,
    )


def pretraining_stage(batch_size: int) -> Stage:
    """SimCLR by OpenCoS's recipe."""
    return simclr_stage(
        share=PRETRAINING_STEPS, batch_size=batch_size, view=contrastive, optimizer=lars(1.5)
    )


def weigh_everything(run: Round) -> None:
    """Add the source "everything", which draws every row equally often."""
    run.memory["everything"] = np.ones(run.task.size, np.float32)
