"""OSP: out-of-distribution semantic pruning (Wang et al., CVPR 2023).

It trains and filters as T2T does. A bank for each class collects the features of unknown images
that resemble it. From an image's features, the part along one of those is pruned, and the
prediction must stay the same.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import softmax

from jaxossl import augment
from jaxossl.calibration.otsu import otsu
from jaxossl.methods import losses, optimizers, t2t
from jaxossl.methods.losses import Logits
from jaxossl.methods.shared.features import feature_width
from jaxossl.methods.shared.rotation import ROTATION
from jaxossl.models.heads import Linear
from jaxossl.settings import Fraction, Positive
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms
from jaxossl.vectors import unit

RAMP, SELECTIONS = 0.4, 5  # of the second stage


@dataclass(frozen=True, kw_only=True)
class Osp(Method):
    """Defaults follow the authors' code.

    Attributes:
        pruning: The share γ of the features' part along a bank entry that is removed.
        bank_threshold: Only a max-softmax below this enters a bank. By default 0.2, or 2/K.
    """

    paper_steps = 150_000

    batch_size: int = 64
    unlabeled_batch_size: int = 320
    pretrain_rate: float = 0.1
    rate: float = 0.001
    weight_decay: float = 5e-4
    threshold: Fraction = 0.8
    temperature: Positive = 0.4
    pruning: Fraction = 0.6
    bank_size: int = 5000
    bank_threshold: Fraction | None = None

    def stages(self, task: Task) -> list[Stage]:
        first, _ = t2t.T2t(
            batch_size=self.batch_size,
            pretrain_rate=self.pretrain_rate,
            weight_decay=self.weight_decay,
        ).stages(task)
        labeled, upright = first.streams
        views = {"weak": augment.weak, "strong": augment.strong}
        kept = Stream("kept", self.unlabeled_batch_size, views)
        second = replace(
            first,
            name="pruning",
            share=2 / 3,
            streams=(replace(labeled, passes=2), upright, kept),
            loss=self.loss,
            optimizer=optimizers.sgd(self.rate, self.weight_decay, decay_all=True),
            begin=self.begin,
            refresh=self.refresh,
            rounds=100,
        )
        return [replace(first, share=1 / 3), second]

    def begin(self, run: Round) -> None:
        task = run.task
        run.memory |= {
            "kept": run.memory["pool"],
            # Directions only. Half precision halves what is most of a checkpoint.
            "banks": np.zeros((task.classes, self.bank_size, feature_width(task)), np.float16),
            "bank counts": np.zeros(task.classes, np.int32),
        }

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        labeled, weak = net(batch["labeled"], batch["weak"])
        [again], [strong] = net(batch["labeled"]), net(batch["strong"])
        images, rotations = augment.all_rotations(batch["upright"])
        [rotated] = net(images)
        upright = {name: output[: len(batch["upright"])] for name, output in rotated.items()}
        labels, keys = batch.labels["labeled"], jax.random.split(batch.key, 4)

        def pruned_logits(key: Array, z: Array, classes: Array) -> Logits:
            b = unit(_draw_from_banks(key, classes, memory).astype(z.dtype))
            pruned = {"features": z - self.pruning * (z * b).sum(axis=-1, keepdims=True) * b}
            head = Linear(len(memory["banks"]))
            return jnp.asarray(head.apply({"params": net.params["logits"]}, pruned))

        def uda(teacher: Logits, student: Logits, drawn: Array | float = 1.0) -> Array:
            divergence = losses.sharpened_divergence(teacher, student, self.temperature)
            return losses.kept_mean(divergence, drawn * losses.confident(teacher, self.threshold))

        pruned = pruned_logits(keys[0], again["features"], labels)
        pruned_strong = pruned_logits(keys[1], strong["features"], strong["logits"].argmax(axis=-1))
        ramp = losses.ramp(batch.progress, RAMP)
        return {
            "supervised": losses.cross_entropy(labeled["logits"], labels).mean() / 2,
            "pruned_supervised": losses.cross_entropy(pruned, labels).mean() / 2,
            "matching": t2t.matching(net, keys[2], labeled, labels),
            "rotation": losses.cross_entropy(rotated[ROTATION], rotations).mean(),
            "matching_entropy": ramp * t2t.matching_entropy(net, keys[3], upright),
            "consistency": ramp * uda(weak["logits"], pruned_strong, batch.drawn["weak"]) / 2,
            "labeled_consistency": ramp * uda(labeled["logits"], pruned) / 2,
        }, memory

    def refresh(self, run: Round) -> None:
        if (selection := int(SELECTIONS * run.progress)) != run.archive.get("selection"):
            match = t2t.match_probabilities(run)
            tau, lowest = otsu(match), match.min()
            run.memory["kept"] = run.task.spread(run.sample, match > tau)
            is_low = match < min(0.2, lowest + 0.2 * (tau - lowest))
            run.archive |= {"selection": selection, "low": run.task.spread(run.sample, is_low)}
            run.log["kept_share"] = (match > tau).mean()
        if len(low := np.flatnonzero(run.archive["low"])):
            self.fill_banks(run, run.scan(low, augment.weak))
        run.log["bank_entries"] = run.memory["bank counts"].sum()

    def fill_banks(self, run: Round, low: dict[str, np.ndarray]) -> None:
        """The newest entries go in front, and push the oldest out."""
        p, banks, counts = softmax(low["logits"], 1), run.memory["banks"], run.memory["bank counts"]
        threshold = max(0.2, 2 / len(banks)) if self.bank_threshold is None else self.bank_threshold
        for k, bank in enumerate(banks):
            new = unit(low["features"][(p.max(axis=1) < threshold) & (p.argmax(axis=1) == k)])
            bank[:] = np.concatenate([new, bank])[: self.bank_size]
            counts[k] = min(counts[k] + len(new), self.bank_size)

    def finish(self, run: Round) -> Verdict:
        return Verdict(detector=t2t.Mismatch())


def _draw_from_banks(key: Array, classes: Array, memory: Memory) -> Array:
    """From each class's bank, or else the first with entries. Zeros while all are empty."""
    counts = memory["bank counts"]
    banks = jnp.where(counts[classes] > 0, classes, (counts > 0).argmax())
    slots = (jax.random.uniform(key, classes.shape) * counts[banks]).astype(int)
    return memory["banks"][banks, slots]
