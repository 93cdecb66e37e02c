"""UDA: unsupervised data augmentation (Xie et al., 2020, arXiv:1904.12848).

A strong view learns the sharpened prediction for a weak view, where that is confident.
"""

from dataclasses import dataclass

from jaxossl import augment
from jaxossl.methods import losses, optimizers
from jaxossl.models.heads import Linear
from jaxossl.settings import Fraction, Positive
from jaxossl.training.method import Method
from jaxossl.training.rounds import Memory, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms


@dataclass(frozen=True, kw_only=True)
class Uda(Method):
    """`threshold` applies to the prediction before `temperature` sharpens it."""

    paper_steps = 2**20

    batch_size: int = 64
    unlabeled_batch_size: int = 448
    rate: float = 0.03
    weight_decay: float = 5e-4
    threshold: Fraction = 0.8
    temperature: Positive = 0.4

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

    def loss(
        self, net: Net, batch: Batch, memory: Memory, head: str = "logits"
    ) -> tuple[Terms, Memory]:
        outputs = net(batch["labeled"], batch["weak"], batch["strong"])
        labeled, weak, strong = (output[head] for output in outputs)
        divergence = losses.sharpened_divergence(weak, strong, self.temperature)
        return {
            "supervised": losses.cross_entropy(labeled, batch.labels["labeled"]).mean(),
            "consistency": (losses.confident(weak, self.threshold) * divergence).mean(),
        }, memory
