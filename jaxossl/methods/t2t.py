"""T2T: trash to treasure (Huang et al., 2021, arXiv:2108.05617).

The whole pool trains the features through rotation. A matching head learns whether an image fits a
class, and UDA then trains on the pool images that fit their predicted class.
"""

from dataclasses import dataclass, replace

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array
from scipy.special import expit

from jaxossl import augment
from jaxossl.calibration.otsu import otsu
from jaxossl.methods import losses, optimizers
from jaxossl.methods.shared.rotation import ROTATION
from jaxossl.models.heads import Linear
from jaxossl.models.network import Model, Outputs
from jaxossl.models.open_heads import Matching
from jaxossl.scores.detectors import Scores
from jaxossl.settings import Fraction, Positive
from jaxossl.storage import storable
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms

RAMP = 0.2  # of the second stage


@dataclass(frozen=True, kw_only=True)
class T2t(Method):
    """`pretrain` runs a first stage without UDA, at the learning rate `pretrain_rate`."""

    paper_steps = 250_000

    pretrain: bool = True
    batch_size: int = 64
    unlabeled_batch_size: int = 320
    pretrain_rate: float = 0.1
    rate: float = 0.03
    weight_decay: float = 5e-4
    threshold: Fraction = 0.8
    temperature: Positive = 0.4

    def stages(self, task: Task) -> list[Stage]:
        drops = optimizers.stepped(0.2, at=(0.3, 0.6, 0.8))
        first = Stage(
            name="pretraining",
            share=0.2,
            streams=(
                Stream("labeled", self.batch_size, {"labeled": augment.weak}),
                Stream("pool", self.batch_size, {"upright": augment.weak}, passes=4),
            ),
            heads={
                "logits": Linear(task.classes),
                ROTATION: Linear(4),
                "match": Matching(task.classes),
            },
            loss=self.loss,
            optimizer=optimizers.sgd(self.pretrain_rate, self.weight_decay, drops, decay_all=True),
            average=0,
        )
        views = {"weak": augment.weak, "strong": augment.strong}
        second = replace(
            first,
            name="filtered",
            share=0.8,
            streams=(*first.streams, Stream("kept", self.unlabeled_batch_size, views)),
            optimizer=optimizers.sgd(self.rate, self.weight_decay, decay_all=True),
            begin=lambda run: run.memory.update(kept=run.memory["pool"]),
            refresh=self.refilter,
            rounds=10,
        )
        return [first, second] if self.pretrain else [second]

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        labeled, *kept = net(
            *(batch[v] for v in ("labeled", "weak", "strong") if v in batch.images)
        )
        images, rotations = augment.all_rotations(batch["upright"])
        [rotated] = net(images)
        labels, keys = batch.labels["labeled"], jax.random.split(batch.key)
        terms = {
            "supervised": losses.cross_entropy(labeled["logits"], labels).mean(),
            "matching": matching(net, keys[0], labeled, labels),
            "rotation": losses.cross_entropy(rotated[ROTATION], rotations).mean(),
        }
        if kept:
            weak, strong = (output["logits"] for output in kept)
            upright = {name: output[: len(batch["upright"])] for name, output in rotated.items()}
            divergence = losses.sharpened_divergence(weak, strong, self.temperature)
            mask = losses.confident(weak, self.threshold) * batch.drawn["weak"]
            ramp = losses.ramp(batch.progress, RAMP)
            terms["matching_entropy"] = ramp * matching_entropy(net, keys[1], upright)
            terms["consistency"] = ramp * losses.kept_mean(divergence, mask)
        return terms, memory

    def refilter(self, run: Round) -> None:
        match = match_probabilities(run)
        kept = match > otsu(match)
        run.memory["kept"] = run.task.spread(run.sample, kept)
        run.log["kept_share"] = kept.mean()

    def finish(self, run: Round) -> Verdict:
        return Verdict(detector=Mismatch())


@dataclass(frozen=True, kw_only=True)
class T2tNoPretrain(T2t):
    paper_steps = 200_000

    pretrain: bool = False


def match_probabilities(run: Round) -> np.ndarray:
    """How likely each image of the round's sample is to match its predicted class."""
    return expit(-run.score(run.sample, Mismatch()).astype(float))


def matching(net: Net, key: Array, labeled: Outputs, labels: Array) -> Array:
    """An image matches its label, and neither the likeliest wrong class nor a random third."""
    classes = jnp.arange(labeled["logits"].shape[-1])
    wrong = classes != labels[:, None]
    hard = jnp.where(wrong, labeled["logits"], -jnp.inf).argmax(axis=-1)
    queries = [labels, hard]
    if len(classes) > 2:
        queries.append(losses.draw_among(key, wrong & (classes != hard[:, None])))
    log_odds = _match(net, labeled, queries)
    return optax.sigmoid_binary_cross_entropy(
        log_odds, jnp.arange(len(log_odds)) < len(labels)
    ).mean()


def matching_entropy(net: Net, key: Array, pool: Outputs) -> Array:
    """The head's entropy for the predicted class, and for a random other one."""
    predicted = pool["logits"].argmax(axis=-1)
    other = losses.draw_among(key, jnp.arange(pool["logits"].shape[-1]) != predicted[:, None])
    return losses.binary_entropy(_match(net, pool, [predicted, other])).mean()


def _match(net: Net, outputs: Outputs, queries: list[Array]) -> Array:
    """One training pass of the matching head, over the images paired with each list of classes."""
    statistics = net.statistics["batch_stats"]
    log_odds, moved = Matching(outputs["logits"].shape[-1]).apply(
        {"params": net.params["match"], "batch_stats": statistics["match"]},
        jnp.tile(outputs["features"], (len(queries), 1)),
        jnp.concatenate(queries),
        train=True,
        method="pairs",
        mutable=["batch_stats"],
    )
    net.statistics = {
        **net.statistics,
        "batch_stats": {**statistics, "match": moved["batch_stats"]},
    }
    return log_odds


@storable
@flax.struct.dataclass
class Mismatch:
    """The log-odds, by the head "match", that the image does not match its predicted class."""

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        return -outputs["match"]
