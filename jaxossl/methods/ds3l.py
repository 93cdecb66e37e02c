"""DS3L: deep safe semi-supervised learning (Guo et al., ICML 2020).

Two noisy views of a pool image must agree, as far as a weight network says. That network learns by
looking ahead: it favours the images whose update would lower the labeled loss.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxossl.methods import losses, optimizers
from jaxossl.methods.shared.look_ahead import (
    first_meta_state,
    meta_gradient,
    meta_network,
    meta_step,
)
from jaxossl.methods.shared.noisy_input import noisy_scaling, small_shift
from jaxossl.models.heads import Linear
from jaxossl.models.network import Variables
from jaxossl.training.method import Method
from jaxossl.training.rounds import Memory, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms

PASSES = "trial first", "trial second", "first", "second"  # each has views of its own


@dataclass(frozen=True, kw_only=True)
class Ds3l(Method):
    """Consistency training with a learned weight for each pool image.

    Attributes:
        meta_rate: The learning rate of the weight network.
        noise: The standard deviation of the noise on the scaled input.
    """

    paper_steps = 200_000

    batch_size: int = 50
    unlabeled_batch_size: int = 50
    rate: float = 3e-4
    meta_rate: float = 6e-5
    consistency_weight: float = 10.0
    noise: float = 0.15

    def stages(self, task: Task) -> list[Stage]:
        labeled = {f"{name} labeled": small_shift for name in (*PASSES, "ahead")}
        pool = {f"{name} pool": small_shift for name in PASSES}
        return [
            Stage(
                streams=(
                    Stream("labeled", self.batch_size, labeled),
                    Stream("pool", self.unlabeled_batch_size, pool),
                ),
                heads={"logits": Linear(task.classes)},
                loss=self.loss,
                optimizer=optimizers.adam(self.rate),
                scaling=noisy_scaling(task, self.noise),
                average=0,
                begin=lambda run: run.memory.update(meta=first_meta_state(run.rng, task.classes)),
                look_ahead=self.look_ahead,
            )
        ]

    def objective(self, batch: Batch, net: Net, meta: Variables, trial: bool = False) -> Terms:
        """Only in the `trial` step does the gradient flow through the weights."""
        one, two = PASSES[:2] if trial else PASSES[2:]
        labeled, first = net(batch[f"{one} labeled"], batch[f"{one} pool"])
        _, second = net(batch[f"{two} labeled"], batch[f"{two} pool"])
        p = jax.nn.softmax(first["logits"])
        target = jax.lax.stop_gradient(p)
        distances = jnp.square(jax.nn.softmax(second["logits"]) - target).mean(axis=-1)
        weights = meta_network(meta, p if trial else target)
        ramp = self.consistency_weight * losses.gaussian_ramp(batch.progress, 1.0)
        supervised = losses.cross_entropy(labeled["logits"], batch.labels["first labeled"])
        return {
            # The authors divide by the whole batch, pool images included.
            "supervised": supervised.sum() / (len(supervised) + len(distances)),
            "consistency": ramp * (weights * distances).sum() / (weights.sum() + 1e-8),
        }

    def look_ahead(self, net: Net, batch: Batch, memory: Memory) -> Memory:
        def labeled_loss(ahead: Net) -> Array:
            [labeled] = ahead(batch["ahead labeled"])
            return losses.cross_entropy(labeled["logits"], batch.labels["ahead labeled"]).mean()

        objective = partial(self.objective, batch, trial=True)
        gradient = meta_gradient(net, memory["meta"]["params"], objective, labeled_loss)
        return meta_step(memory, gradient, self.meta_rate, batch.step)

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        return self.objective(batch, net, memory["meta"]["params"]), memory
