"""Pseudo-Label (Lee, 2013), with the threshold that later benchmarks add.

The network's confident predictions for the pool become targets for the same images.
"""

from dataclasses import dataclass

from jaxossl import augment
from jaxossl.methods import losses, optimizers
from jaxossl.models.heads import Linear
from jaxossl.settings import Fraction
from jaxossl.training.method import Method
from jaxossl.training.rounds import Memory, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms


@dataclass(frozen=True, kw_only=True)
class PseudoLabel(Method):
    """`ramp` is the share of the run over which the pool's weight rises to 1."""

    paper_steps = 2**20

    batch_size: int = 64
    unlabeled_batch_size: int = 64
    rate: float = 0.03
    weight_decay: float = 5e-4
    threshold: Fraction = 0.95
    ramp: Fraction = 0.4

    def stages(self, task: Task) -> list[Stage]:
        return [
            Stage(
                streams=(
                    Stream("labeled", self.batch_size, {"labeled": augment.weak}),
                    Stream("pool", self.unlabeled_batch_size, {"weak": augment.weak}),
                ),
                heads={"logits": Linear(task.classes)},
                loss=self.loss,
                optimizer=optimizers.sgd(self.rate, self.weight_decay),
            )
        ]

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        [labeled] = net(batch["labeled"])
        [weak] = net(batch["weak"], update=False)
        pseudo = losses.pseudo_label(weak["logits"], weak["logits"], self.threshold)
        weight = losses.ramp(batch.progress, self.ramp) * batch.drawn["weak"]
        return {
            "supervised": losses.cross_entropy(labeled["logits"], batch.labels["labeled"]).mean(),
            "pseudo_label": (weight * pseudo).mean(),
        }, memory
