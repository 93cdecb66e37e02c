"""BDMatch (Hang and Zhang, ICML 2024): binary decomposition.

Each class is a binary task with features of its own, and an unknown image is a negative of all.
Every such task is imbalanced, so one branch corrects its logits for that, and predicts. A second,
uncorrected branch only shapes the features.
"""

import math
from dataclasses import dataclass
from functools import partial

import flax.struct
import jax
import numpy as np
import optax
from jax.scipy.special import logit
from jaxtyping import Array

from jaxossl import augment
from jaxossl.errors import InputError
from jaxossl.methods import losses, optimizers
from jaxossl.methods.losses import Logits
from jaxossl.methods.shared.rotation import ROTATION
from jaxossl.models.heads import Linear
from jaxossl.models.label_specific import BinaryLogits, LabelSpecific, Pooled, Unpooled
from jaxossl.models.network import Model, Outputs
from jaxossl.scores.detectors import Scores
from jaxossl.settings import Fraction
from jaxossl.storage import storable
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms

WARM_UP = 1 / 256  # of the run, before the pool enters the loss
binary_cross_entropy = optax.sigmoid_binary_cross_entropy


@dataclass(frozen=True, kw_only=True)
class BdMatch(Method):
    """Defaults follow the authors' CIFAR-10 run.

    Attributes:
        adjustment: The paper's τ, the strength of the balanced branch's correction.
        threshold, negative_threshold: A probability above the first is a positive pseudo-label,
            and one below the second a negative one.
        rotation: Add the rotation task, as the authors do on CIFAR-100.
    """

    paper_steps = 2**18

    batch_size: int = 64
    unlabeled_batch_size: int = 448
    rate: float = 0.03
    weight_decay: float = 5e-4
    adjustment: float = 0.5
    threshold: Fraction = 0.99
    negative_threshold: Fraction = 0.01
    drop_path: Fraction = 0.2
    rotation: bool = False

    def stages(self, task: Task) -> list[Stage]:
        if task.pretrained is not None:
            raise InputError(
                "bdmatch trains its network from the start, and takes no pretrained backbone. "
                "Choose one such as --backbone wrn-28-2."
            )
        strong = partial(augment.strong, policy="usb")
        views: dict[str, augment.View] = {"weak": augment.weak, "strong": strong}
        streams = [
            Stream("labeled", self.batch_size, {"labeled": augment.weak}),
            Stream("pool", self.unlabeled_batch_size, views),
        ]
        heads = {
            "specific": LabelSpecific(task.classes, self.drop_path),
            "logits": BinaryLogits(),
            "standard": BinaryLogits(),
            "features": Pooled(),
        }
        if self.rotation:
            streams.append(Stream("pool", self.batch_size, {"upright": augment.weak}, passes=4))
            heads[ROTATION] = Linear(4, bias=False)
        return [
            Stage(
                streams=tuple(streams),
                backbone=Unpooled(task.backbone),
                heads=heads,
                loss=self.loss,
                optimizer=optimizers.sgd(self.rate, self.weight_decay),
                begin=lambda run: run.memory.update(prior=np.full(task.classes, 0.5, np.float32)),
            )
        ]

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        labeled, weak, strong = net(batch["labeled"], batch["weak"], batch["strong"])
        weak, classes = jax.lax.stop_gradient(weak), labeled["logits"].shape[-1]
        targets = jax.nn.one_hot(batch.labels["labeled"], classes)
        # A class has K − 1 labeled negatives for each positive. In the pool, π tracks its share.
        shifted = labeled["logits"] - self.adjustment * math.log(classes - 1)
        positives = jax.nn.sigmoid(weak["logits"]).mean(axis=0)
        prior = losses.moving_average(memory["prior"], positives, batch.step)
        teacher = weak["logits"] - self.adjustment * logit(prior)

        started = batch.progress >= WARM_UP
        terms = {
            "supervised": binary_cross_entropy(shifted, targets).sum(axis=-1).mean(),
            "standard": binary_cross_entropy(labeled["standard"], targets).sum(axis=-1).mean(),
            "pseudo_label": started * self.pseudo_label(teacher, strong["logits"]),
            "standard_pseudo_label": started
            * self.pseudo_label(weak["standard"], strong["standard"]),
        }
        if self.rotation:
            images, rotations = augment.all_rotations(batch["upright"])
            [rotated] = net(images, update=False)
            terms["rotation"] = losses.cross_entropy(rotated[ROTATION], rotations).mean()
        return terms, memory | {"prior": prior}

    def pseudo_label(self, teacher: Logits, student: Logits) -> Array:
        """A sure positive labels all of an image's tasks. Otherwise only sure negatives count."""
        p = jax.nn.sigmoid(teacher)
        positive = p.max(axis=-1, keepdims=True) >= self.threshold
        targets = positive * jax.nn.one_hot(teacher.argmax(axis=-1), p.shape[-1])
        counts = positive | (p <= self.negative_threshold)
        return (counts * binary_cross_entropy(student, targets)).sum(axis=-1).mean()

    def finish(self, run: Round) -> Verdict:
        return Verdict(detector=AllReject())


@storable
@flax.struct.dataclass
class AllReject:
    """The log-odds against the likeliest class, where every logit is a binary task's."""

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        return -outputs["logits"].max(axis=-1)
