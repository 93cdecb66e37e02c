"""IOMatch (Li et al., 2023, arXiv:2308.13168).

The classifier and one-vs-all detectors together give each pool image a soft target over K + 1
classes. An open-set head learns those targets, so that unknown images train the network too.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxossl import augment
from jaxossl.methods import losses, optimizers
from jaxossl.models.heads import Linear, Mlp
from jaxossl.models.open_heads import OneVsAll
from jaxossl.scores.from_heads import NovelOutputs
from jaxossl.settings import Fraction
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms

WARM_UP = 1 / 256  # of the run, before the open-set head trains
ALIGNED_BATCHES = 128


@dataclass(frozen=True, kw_only=True)
class IoMatch(Method):
    """Defaults follow the authors' CIFAR-10 run.

    Attributes:
        threshold, open_threshold: The paper's τ_p and τ_q.
        align: Divide predictions by their recent mean, as the authors do on CIFAR-100.
    """

    paper_steps = 2**18

    batch_size: int = 64
    unlabeled_batch_size: int = 448
    rate: float = 0.03
    weight_decay: float = 5e-4
    threshold: Fraction = 0.95
    open_threshold: Fraction = 0.5
    align: bool = False

    def stages(self, task: Task) -> list[Stage]:
        views: dict[str, augment.View] = {
            "weak": augment.weak,
            "strong": partial(augment.strong, policy="usb"),
        }
        return [
            Stage(
                streams=(
                    Stream("labeled", self.batch_size, {"labeled": augment.weak}),
                    Stream("pool", self.unlabeled_batch_size, views),
                ),
                heads={
                    "logits": Linear(task.classes),
                    "projection": Mlp(128),
                    "ova": OneVsAll(task.classes, source="projection"),
                    "open": Linear(task.classes + 1, source="projection"),
                },
                loss=self.loss,
                optimizer=optimizers.sgd(self.rate, self.weight_decay),
                begin=self.begin,
            )
        ]

    def begin(self, run: Round) -> None:
        run.memory["recent"] = np.zeros((ALIGNED_BATCHES, run.task.classes), np.float32)

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        labeled, weak, strong = net(batch["labeled"], batch["weak"], batch["strong"])
        weak, labels = jax.lax.stop_gradient(weak), batch.labels["labeled"]
        p = jax.nn.softmax(weak["logits"])
        if self.align:
            recent = memory["recent"].at[batch.step % ALIGNED_BATCHES].set(p.mean(axis=0))
            p /= recent.mean(axis=0) + 1e-6
            p, memory = p / p.sum(axis=-1, keepdims=True), {**memory, "recent": recent}
        unknown = (p * jax.nn.sigmoid(-weak["ova"])).sum(axis=-1)
        targets = jnp.column_stack([p * jax.nn.sigmoid(weak["ova"]), unknown])

        inlier = (p.max(axis=-1) >= self.threshold) & (unknown < 0.5)
        decided = (targets.max(axis=-1) >= self.open_threshold) & (batch.progress >= WARM_UP)
        return {
            "supervised": losses.cross_entropy(labeled["logits"], labels).mean(),
            "one_vs_all": losses.one_vs_all(labeled["ova"], labels).mean(),
            "inlier": (inlier * losses.soft_cross_entropy(strong["logits"], p)).mean(),
            "open_set": (decided * losses.soft_cross_entropy(strong["open"], targets)).mean(),
        }, memory

    def finish(self, run: Round) -> Verdict:
        return Verdict(detector=NovelOutputs())
