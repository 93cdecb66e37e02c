"""The labeled images alone: the baseline that every other method has to beat.

It gets every label, and sieve's optimiser and views, which suit it better than the papers' SGD on
weak views. `--set optimizer=sgd --set strong_views=false` gives the papers' baseline.
"""

from dataclasses import dataclass

import numpy as np

from jaxossl import augment
from jaxossl.methods import losses, optimizers
from jaxossl.models.heads import Linear
from jaxossl.training.method import Method
from jaxossl.training.rounds import Memory, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms


@dataclass(frozen=True, kw_only=True)
class Supervised(Method):
    """Cross-entropy on the labeled images.

    Attributes:
        rate: Muon's learning rate.
        strong_views: Whether half of each batch is augmented strongly.
    """

    uses_pool = False
    has_frozen_form = True

    batch_size: int = 128
    rate: float = 0.02
    strong_views: bool = True

    def hold_out(self, counts: np.ndarray, on_protocol: bool) -> np.ndarray:
        return 0 * counts

    def stages(self, task: Task) -> list[Stage]:
        light, heavy = task.light_and_heavy if self.strong_views else (augment.weak, augment.weak)
        half = (self.batch_size + 1) // 2
        return [
            Stage(
                streams=(
                    Stream("labeled", half, {"light": light}),
                    Stream("labeled", half, {"heavy": heavy}),
                ),
                heads={"logits": Linear(task.classes)},
                loss=self.loss,
                optimizer=optimizers.muon(self.rate),
                average=0.99,
            )
        ]

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        light, heavy = net(batch["light"], batch["heavy"])
        loss = losses.cross_entropy(light["logits"], batch.labels["light"])
        loss += losses.cross_entropy(heavy["logits"], batch.labels["heavy"])
        return {"supervised": loss.mean() / 2}, memory
