"""OpenLDN (Rizve et al., 2022, arXiv:2207.02261).

First, extra outputs discover novel classes: predictions must agree with a pairwise similarity
network, which learns by looking ahead. Then each novel class's most confident images count as
labeled, and a new network learns all classes with UDA.
"""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import log_softmax

from jaxossl import augment
from jaxossl.methods import losses, optimizers
from jaxossl.methods.shared.look_ahead import (
    first_meta_state,
    meta_gradient,
    meta_network,
    meta_step,
)
from jaxossl.methods.shared.promotion import promote
from jaxossl.methods.uda import Uda
from jaxossl.models.heads import Linear
from jaxossl.models.network import Variables
from jaxossl.models.open_heads import KnownOutputs
from jaxossl.scores.from_heads import NovelOutputs
from jaxossl.settings import Fraction
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms
from jaxossl.vectors import unit

DISCOVERY_STEPS = 12_500  # 50 epochs of CIFAR


@dataclass(frozen=True, kw_only=True)
class OpenLdn(Method):
    """The settings are those of discovery; the second stage has UDA's defaults.

    Attributes:
        novel_classes: How many unknown classes the pool holds. By default, as many as are known.
    """

    paper_steps = DISCOVERY_STEPS + Uda.paper_steps

    novel_classes: int | None = None
    batch_size: int = 100
    unlabeled_batch_size: int = 100
    rate: float = 5e-4
    meta_rate: float = 1e-4
    threshold: Fraction = 0.5

    def stages(self, task: Task) -> list[Stage]:
        outputs = task.classes + (self.novel_classes or task.classes)
        views = {"weak": augment.weak, "strong": augment.strong}
        discovery = Stage(
            name="discovery",
            share=DISCOVERY_STEPS,
            floor=250,
            streams=(
                Stream("labeled", self.batch_size, {"labeled": augment.weak}, passes=3),
                Stream("pool", self.unlabeled_batch_size, views, passes=3),
            ),
            heads={"open": Linear(outputs), "logits": KnownOutputs(task.classes)},
            loss=self.loss,
            optimizer=optimizers.adam(self.rate),
            average=0,
            begin=self.begin,
            look_ahead=self.look_ahead,
        )
        closed_world = replace(
            Uda().stages(task)[0],
            name="closed-world",
            share=Uda.paper_steps,
            floor=250,
            heads=discovery.heads,
            loss=partial(Uda().loss, head="open"),
            inherit=False,
            refresh=self.relabel,
            rounds=Uda.paper_steps // 10_240,
            shortest_round=100,
        )
        return [discovery, closed_world]

    def begin(self, run: Round) -> None:
        images = jax.ShapeDtypeStruct((1, *run.task.image_shape), jnp.float32)
        width = jax.eval_shape(run.model.__call__, images)["features"].shape[-1]
        run.memory["meta"] = first_meta_state(run.rng, width, width)

    def objective(self, batch: Batch, net: Net, meta: Variables, trial: bool = False) -> Terms:
        """Only in the `trial` step does the gradient flow through the similarity network."""
        labeled, weak, strong = net(batch["labeled"], batch["weak"], batch["strong"])
        z, logits = (jnp.concatenate([labeled[name], weak[name]]) for name in ("features", "open"))
        z = z if trial else jax.lax.stop_gradient(z)
        similar, p = meta_network(meta, z[:, None], z[None]), unit(jax.nn.softmax(logits))
        pseudo = losses.pseudo_label(weak["open"], strong["open"], self.threshold)
        return {
            "supervised": losses.cross_entropy(labeled["open"], batch.labels["labeled"]).mean(),
            "pseudo_label": pseudo.mean(),
            "pairs": jnp.square(p @ p.T - similar).mean(),
            "balance": -losses.entropy_of_mean(logits),
        }

    def look_ahead(self, net: Net, batch: Batch, memory: Memory) -> Memory:
        def labeled_loss(ahead: Net) -> Array:
            labeled = ahead(batch["labeled"], batch["weak"], batch["strong"])[0]
            return losses.cross_entropy(labeled["open"], batch.labels["labeled"]).mean()

        objective = partial(self.objective, batch, trial=True)
        gradient = meta_gradient(net, memory["meta"]["params"], objective, labeled_loss)
        return meta_step(memory, gradient, self.meta_rate, batch.step)

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        return self.objective(batch, net, memory["meta"]["params"]), memory

    def relabel(self, run: Round) -> None:
        """Give each novel class its most confident images, as many as a known class has labels."""
        model = run.finished["discovery"] if run.index == 0 else run.model
        log_p = log_softmax(run.scan(run.sample, model=model)["open"].astype(float), axis=1)
        predicted, ranked = log_p.argmax(axis=1), np.argsort(-log_p.max(axis=1), kind="stable")
        count = len(run.task.labeled) // run.task.classes
        novel = range(run.task.classes, log_p.shape[1])
        chosen = np.concatenate([ranked[predicted[ranked] == k][:count] for k in novel])
        promote(run, run.sample[chosen], predicted[chosen])

    def finish(self, run: Round) -> Verdict:
        return Verdict(detector=NovelOutputs())
