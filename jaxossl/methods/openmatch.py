"""OpenMatch (Saito et al., 2021, arXiv:2105.14148).

One-vs-all detectors learn from the labels and from agreeing across two views of the pool. After a
warm-up, FixMatch trains on the pool images that the predicted class's detector accepts.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jaxossl import augment
from jaxossl.methods import losses, optimizers
from jaxossl.models.heads import Linear
from jaxossl.models.open_heads import OneVsAll
from jaxossl.scores.from_heads import OneVsAllRejection
from jaxossl.settings import Fraction
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms

WARM_UP = 10 / 512  # of the authors' 512 epochs


@dataclass(frozen=True, kw_only=True)
class OpenMatch(Method):
    """Defaults follow the authors' CIFAR-10 script, whose `threshold` of 0 keeps every image."""

    paper_steps = 2**19

    batch_size: int = 64
    unlabeled_batch_size: int = 128
    rate: float = 0.03
    weight_decay: float = 5e-4
    entropy_weight: float = 0.1
    consistency_weight: float = 0.5
    threshold: Fraction = 0.0

    def stages(self, task: Task) -> list[Stage]:
        size, weak = self.unlabeled_batch_size, augment.weak
        warm_up = Stage(
            name="warm-up",
            share=WARM_UP,
            floor=150,  # without a threshold, early mistakes would reinforce themselves
            streams=(
                Stream("labeled", self.batch_size, {"flipped": augment.flip, "labeled": weak}),
                Stream("pool", size, {"first": weak, "second": weak}),
            ),
            heads={"logits": Linear(task.classes), "ova": OneVsAll(task.classes)},
            loss=self.loss,
            optimizer=optimizers.sgd(self.rate, self.weight_decay, optimizers.constant),
        )
        kept = Stream("kept", size, {"weak": weak, "strong": augment.strong})
        filtered = replace(
            warm_up,
            name="filtered",
            share=1 - WARM_UP,
            streams=(*warm_up.streams, kept),
            optimizer=optimizers.sgd(self.rate, self.weight_decay),
            begin=lambda run: run.memory.update(kept=run.memory["pool"]),
            refresh=self.refilter,
            rounds=502,
        )
        return [warm_up, filtered]

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        both = jnp.concatenate([batch["flipped"], batch["labeled"]])
        labels = jnp.tile(batch.labels["labeled"], 2)
        labeled, first, second = net(both, batch["first"], batch["second"])
        entropy = losses.binary_entropy(jnp.stack([first["ova"], second["ova"]]))
        # The inlier and the outlier probability differ by the same amount, hence the 2.
        distances = 2 * jnp.square(jax.nn.sigmoid(first["ova"]) - jax.nn.sigmoid(second["ova"]))
        terms = {
            "supervised": losses.cross_entropy(labeled["logits"], labels).mean(),
            "one_vs_all": losses.one_vs_all(labeled["ova"], labels).mean(),
            "entropy": self.entropy_weight * entropy.mean(),
            "consistency": self.consistency_weight * distances.sum(axis=-1).mean(),
        }
        if "strong" in batch.images:
            weak, strong = net(batch["weak"], batch["strong"])
            pseudo = losses.pseudo_label(weak["logits"], strong["logits"], self.threshold)
            terms["pseudo_label"] = (batch.drawn["weak"] * pseudo).mean()
        return terms, memory

    def refilter(self, run: Round) -> None:
        kept = run.score(run.sample, OneVsAllRejection()) < 0
        run.memory["kept"] = run.task.spread(run.sample, kept)
        run.log["kept_share"] = kept.mean()

    def finish(self, run: Round) -> Verdict:
        return Verdict(detector=OneVsAllRejection())
