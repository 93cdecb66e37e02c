"""CCSSL: class-aware contrastive semi-supervised learning (Yang et al., 2022, arXiv:2203.02261).

FixMatch, plus a contrastive loss in which confident images of one predicted class attract each
other. Any other image attracts only its own second view.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxossl import augment
from jaxossl.methods import losses, optimizers
from jaxossl.methods.shared.contrastive import two_view_loss
from jaxossl.models.heads import Linear, Mlp
from jaxossl.settings import Fraction, Positive
from jaxossl.training.method import Method
from jaxossl.training.rounds import Memory, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms


@dataclass(frozen=True, kw_only=True)
class Ccssl(Method):
    """`push_threshold` is the paper's T_push. The authors' closed-set runs set it to 0."""

    paper_steps = 2**19

    batch_size: int = 64
    unlabeled_batch_size: int = 448
    rate: float = 0.03
    weight_decay: float = 1e-3
    threshold: Fraction = 0.95
    push_threshold: Fraction = 0.9
    temperature: Positive = 0.07
    contrastive_weight: float = 1.0

    def stages(self, task: Task) -> list[Stage]:
        views: dict[str, augment.View] = {
            "weak": augment.weak,
            "strong": augment.strong,
            "cropped": augment.contrastive,
        }
        return [
            Stage(
                streams=(
                    Stream("labeled", self.batch_size, {"labeled": augment.weak}),
                    Stream("pool", self.unlabeled_batch_size, views),
                ),
                heads={"logits": Linear(task.classes), "projection": Mlp(64, slope=0.1)},
                loss=self.loss,
                optimizer=optimizers.sgd(self.rate, self.weight_decay),
            )
        ]

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        labeled, weak, strong, cropped = net(
            batch["labeled"], batch["weak"], batch["strong"], batch["cropped"]
        )
        p = jax.nn.softmax(weak["logits"])
        predicted = p.argmax(axis=-1)
        confidence = p.max(axis=-1) * losses.confident(weak["logits"], self.push_threshold)
        pairs = jnp.outer(confidence, confidence) * (predicted[:, None] == predicted)
        pairs = jnp.fill_diagonal(pairs, 1, inplace=False)
        contrast = two_view_loss(
            strong["projection"], cropped["projection"], self.temperature, pairs
        )
        pseudo = losses.pseudo_label(weak["logits"], strong["logits"], self.threshold)
        return {
            "supervised": losses.cross_entropy(labeled["logits"], batch.labels["labeled"]).mean(),
            "pseudo_label": pseudo.mean(),
            "contrastive": self.contrastive_weight * contrast,
        }, memory
