"""UASD: uncertainty-aware self-distillation (Chen et al., AAAI 2020).

Each image's target is the mean of all the predictions made for it so far. It counts once it is as
confident as the targets of validation images are on average.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxossl.methods import losses, optimizers
from jaxossl.methods.shared.noisy_input import noisy_scaling, small_shift
from jaxossl.models.heads import Linear
from jaxossl.training.method import Method
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms

START, RAMP = 0.2, 0.4  # shares of the run
FIRST_THRESHOLD = 0.9  # until a validation image has been seen


@dataclass(frozen=True, kw_only=True)
class Uasd(Method):
    """`noise` is the standard deviation of the noise on the scaled input."""

    paper_steps = 500_000

    batch_size: int = 50
    unlabeled_batch_size: int = 50
    validation_batch_size: int = 10
    rate: float = 1e-3
    noise: float = 0.15

    def hold_out(self, counts: np.ndarray, on_protocol: bool) -> np.ndarray:
        return counts // 10

    def stages(self, task: Task) -> list[Stage]:
        return [
            Stage(
                streams=(
                    Stream("labeled", self.batch_size, {"labeled": small_shift}),
                    Stream("pool", self.unlabeled_batch_size, {"pool": small_shift}),
                    Stream("validation", self.validation_batch_size, {"validation": small_shift}),
                ),
                heads={"logits": Linear(task.classes)},
                loss=self.loss,
                optimizer=optimizers.adam(self.rate, optimizers.stepped(0.2, at=(0.8,))),
                scaling=noisy_scaling(task, self.noise),
                average=0,
                begin=self.begin,
            )
        ]

    def begin(self, run: Round) -> None:
        run.memory["validation"] = run.task.spread(run.task.held_out)
        run.memory["validation_rows"] = run.task.held_out.astype(np.int32)
        run.memory["sums"] = np.zeros((run.task.size, run.task.classes), np.float32)

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        views = "labeled", "pool", "validation"
        outputs = net(*(batch[view] for view in views))
        logits = jnp.concatenate([output["logits"] for output in outputs])
        rows = jnp.concatenate([batch.rows[view] for view in views])
        drawn = jnp.concatenate([batch.drawn[view] for view in views])

        confidence = _targets(memory["sums"][memory["validation_rows"]]).max(axis=-1)
        seen = confidence > 0
        threshold = jnp.where(seen.any(), losses.kept_mean(confidence, seen), FIRST_THRESHOLD)
        targets = _targets(memory["sums"][rows])
        # The pool stream can draw validation images too, and they must enter no loss.
        kept = (targets.max(axis=-1) >= threshold) * drawn * (1 - memory["validation"][rows])
        weight = (batch.progress >= START) * losses.gaussian_ramp(batch.progress, RAMP)

        sums = memory["sums"].at[rows].add(drawn[:, None] * jax.nn.softmax(logits))
        supervised = losses.cross_entropy(outputs[0]["logits"], batch.labels["labeled"])
        distillation = losses.soft_cross_entropy(logits, targets)
        return {
            "supervised": supervised.mean(),
            "distillation": weight * losses.kept_mean(distillation, kept),
        }, {**memory, "sums": sums}


def _targets(sums: Float[Array, "rows classes"]) -> Float[Array, "rows classes"]:
    """The mean prediction, or zeros for an image that has not been seen."""
    return sums / jnp.maximum(1, sums.sum(axis=-1, keepdims=True))
