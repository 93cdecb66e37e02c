"""FixMatch (Sohn et al., 2020, arXiv:2001.07685).

A confident prediction for a weak view becomes the target for a strong view of the same image.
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
class FixMatch(Method):
    """`threshold` is the paper's τ."""

    paper_steps = 2**20

    batch_size: int = 64
    unlabeled_batch_size: int = 448
    rate: float = 0.03
    weight_decay: float = 5e-4
    threshold: Fraction = 0.95

    def stages(self, task: Task) -> list[Stage]:
        views = {"weak": augment.weak, "strong": augment.strong}
        return [
            Stage(
                streams=(
                    Stream("labeled", self.batch_size, {"labeled": augment.weak}),
                    Stream("pool", self.unlabeled_batch_size, views),
                ),
                heads={"logits": Linear(task.classes)},
                loss=self.loss,
                optimizer=optimizers.sgd(self.rate, self.weight_decay),
            )
        ]

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        labeled, weak, strong = net(batch["labeled"], batch["weak"], batch["strong"])
        pseudo = losses.pseudo_label(weak["logits"], strong["logits"], self.threshold)
        return {
            "supervised": losses.cross_entropy(labeled["logits"], batch.labels["labeled"]).mean(),
            "pseudo_label": pseudo.mean(),
        }, memory
