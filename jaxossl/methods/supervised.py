"""The labeled images alone: the rival that every other method has to beat.

It gets every label, and sieve's optimiser and views, which suit it better than the papers' SGD on
weak views. `--set optimizer=sgd --set strong_views=false` gives the papers' baseline.
"""

from dataclasses import dataclass

import numpy as np

from jaxossl import augment
from jaxossl.methods import losses, optimizers
from jaxossl.methods.base import Method
from jaxossl.methods.rounds import Task
from jaxossl.methods.stage import Batch, Memory, Net, Stage, Stream, Terms
from jaxossl.methods.views import light_and_heavy
from jaxossl.models.heads import Linear


@dataclass(frozen=True, kw_only=True)
class Supervised(Method):
    """Attributes:
    strong_views: Whether half of each batch is augmented strongly.
    """

    uses_pool = False

    batch_size: int = 128
    rate: float = 0.02
    strong_views: bool = True

    def hold_out(self, counts: np.ndarray, on_protocol: bool) -> np.ndarray:
        return 0 * counts

    def stages(self, task: Task) -> list[Stage]:
        light, heavy = light_and_heavy(task) if self.strong_views else (augment.weak, augment.weak)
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
