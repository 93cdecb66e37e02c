"""Sieve: self-training behind a filter that is fitted to labeled images hidden in the pool.

Training alternates between two things:

- A round (`refresh`). The teacher, an EMA of the network, scans part of the pool. Each image gets
  a probability of being unknown, a pseudo-label, and a weight for that pseudo-label.
- Gradient steps (`loss`) on the labels, on those targets, and on predicting an image's rotation.

Some labeled images are held out of every loss, so they show how new images of the known classes
score. screening.py fits the probability of being unknown to them. docs/sieve.md has the reasons.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float
from scipy.special import softmax

from jaxossl import augment, runtime
from jaxossl.methods import losses, optimizers
from jaxossl.methods.shared.rotation import ROTATION
from jaxossl.methods.sieve.scanning import scan_for_training, without_held_out
from jaxossl.methods.sieve.screening import screen
from jaxossl.methods.sieve.verdict import final_verdict
from jaxossl.models.heads import Linear
from jaxossl.settings import Fraction, Positive
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms

# What a round leaves in the memory for each image. Checkpoints hold these keys.
P_UNKNOWN = "u"  # its probability of being unknown
PSEUDO_LABEL = "q"  # a distribution over the known classes
WEIGHT = "w"  # of its pseudo-label in the loss
SCREENED = "screened"  # how often it is drawn; 0 if the last round did not scan it


@dataclass(frozen=True, kw_only=True)
class Sieve(Method):
    """The default method.

    Attributes:
        batch_size: Labeled images in a step. By default 64, and up to 192 on a CPU where labels
            are many.
        unlabeled_batch_size: Pool images in a step that learn from the teacher's targets.
        turn_batch_size: Pool images in a step for the rotation task.
        rate: Muon's learning rate.
        warm_up: The share of the run before the pool is first screened.
        threshold: The confidence that a pseudo-label needs, unless the pool's mean is lower.
        temperature: Sharpens the pseudo-labels. Lower is sharper.
        unlabeled_weight: The weight of the pseudo-label loss at the end. It rises from 0.
    """

    batch_size: int | None = None
    unlabeled_batch_size: int = 256
    turn_batch_size: int = 128
    rate: float = 0.02
    warm_up: Fraction = 0.08
    threshold: Fraction = 0.9
    temperature: Positive = 0.3
    unlabeled_weight: float = 2.0

    has_frozen_form = True

    def hold_out(self, counts: np.ndarray, on_protocol: bool) -> np.ndarray:
        """Hide a tenth of each class's labels in the pool, and up to a fifth where they are few."""
        share = np.clip(120 / counts.sum(), 0.1, 0.2)
        return np.maximum(np.floor(counts * share + 1e-9).astype(int), counts >= 4)

    def stages(self, task: Task) -> list[Stage]:
        """One stage, with heads for the class, the rotation and being unknown."""
        light, heavy = task.light_and_heavy
        half = (self._labeled_batch_size(task) + 1) // 2
        streams = [
            Stream("labeled", half, {"light": light}),
            Stream("labeled", half, {"heavy": heavy}),
            Stream(SCREENED, self.unlabeled_batch_size, {"pool": heavy}),
        ]
        if task.turns == "predict":  # the images have an upright, so a rotation can be told
            streams.append(Stream("pool", self.turn_batch_size, {"upright": light}))
        stage = Stage(
            streams=tuple(streams),
            heads={"logits": Linear(task.classes), ROTATION: Linear(4), "unknown": Linear(1)},
            loss=self.loss,
            optimizer=optimizers.muon(self.rate),
            average=0.98,  # the decay of the teacher's EMA
            begin=self.begin,
            refresh=self.refresh,
            rounds=25,
            shortest_round=5,
            longest_round=100,
        )
        return [stage]

    def begin(self, run: Round) -> None:
        """Keep the held-out images out of training, and start without targets."""
        task = run.task
        run.memory["pool"] = task.spread(without_held_out(task, task.pool))
        for key in (SCREENED, P_UNKNOWN, WEIGHT):
            run.memory[key] = np.zeros(task.size, np.float32)
        run.memory[PSEUDO_LABEL] = np.zeros((task.size, task.classes), np.float32)

    def refresh(self, run: Round) -> None:
        """Screen part of the pool with the teacher, and set the targets of the next steps."""
        if run.progress < self.warm_up - 1e-6:
            return
        task = run.task
        scan = scan_for_training(run, unknown_head_is_trained=run.memory[SCREENED].any())
        screening = screen(scan.labeled, scan.labels, scan.held_out, scan.pool)
        p_unknown = np.where(np.isin(scan.rows, task.declared_unknown), 1, screening.p_unknown)

        pseudo_labels, confident = self._pseudo_labels(run, scan.pool["logits"], p_unknown)
        # Squared, as an unknown image that is trained as a known one is hard to find again.
        weights = (1 - p_unknown) ** 2 * confident

        run.memory[PSEUDO_LABEL] = task.spread(scan.rows, pseudo_labels)
        run.memory[WEIGHT] = task.spread(scan.rows, weights)
        run.memory[P_UNKNOWN] = task.spread(scan.rows, p_unknown)
        # Unknown images only teach the unknown head, so they are drawn half as often.
        run.memory[SCREENED] = task.spread(scan.rows, 1 - p_unknown / 2)
        run.log["unknown_share"] = p_unknown.mean()

    def _pseudo_labels(
        self,
        run: Round,
        logits: Float[np.ndarray, "images classes"],
        p_unknown: Float[np.ndarray, " images"],
    ) -> tuple[np.ndarray, np.ndarray]:
        """The teacher's sharpened predictions, and whether each is confident enough to train on."""
        probabilities, p_known = softmax(logits.astype(float), axis=1), 1 - p_unknown + 1e-9

        # Distribution alignment: pulling the pool's class mix towards the labels' stops one class
        # from taking over early. The pull is bounded and fades, as the pool's true mix may differ.
        labels = run.task.labels[run.task.labeled]
        labeled_mix = np.bincount(labels) / len(labels)
        pool_mix = np.average(probabilities, axis=0, weights=p_known) + 1e-9
        aligned = probabilities * np.clip(labeled_mix / pool_mix, 0.5, 2) ** (1 - run.progress)

        # Early on, few images reach the threshold, so the known images' mean confidence will do.
        confidence = aligned.max(axis=1) / aligned.sum(axis=1)
        threshold = min(self.threshold, np.average(confidence, axis=0, weights=p_known))
        sharpened = softmax(np.log(aligned + 1e-30) / self.temperature, axis=1)
        return sharpened, confidence >= threshold

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        """Cross-entropies for the labels, the pseudo-labels, being unknown, and the rotation."""
        views = [batch["light"], batch["heavy"], batch["pool"]]
        if "upright" in batch.images:
            images, rotations = augment.random_rotations(batch.key, batch["upright"])
            views.append(images)
        light, heavy, pool, *rotated = net(*views)
        labeled = jax.tree.map(lambda *parts: jnp.concatenate(parts), light, heavy)
        labels = jnp.concatenate([batch.labels["light"], batch.labels["heavy"]])

        rows = batch.rows["pool"]
        p_unknown, weights = memory[P_UNKNOWN][rows], memory[WEIGHT][rows]
        pseudo = weights * losses.soft_cross_entropy(pool["logits"], memory[PSEUDO_LABEL][rows])
        # The unknown head learns 0 for labeled images, and `p_unknown` for pool images.
        unknown = optax.sigmoid_binary_cross_entropy(
            jnp.concatenate([labeled["unknown"], pool["unknown"]])[:, 0],
            jnp.concatenate([jnp.zeros(len(labels)), p_unknown]),
        )
        terms = {
            "supervised": losses.cross_entropy(labeled["logits"], labels).mean(),
            "pseudo_label": self.unlabeled_weight * batch.progress * pseudo.mean(),
            "unknown": batch.drawn["pool"].max() * unknown.mean(),  # 0 until the first screening
        }
        if rotated:
            terms[ROTATION] = losses.cross_entropy(rotated[0][ROTATION], rotations).mean()
        return terms, memory

    def finish(self, run: Round) -> Verdict:
        """Screen once more, to fit the detector that the model ships with."""
        return final_verdict(run)

    def cpu_images(self, task: Task) -> int:
        """The training images of a default run on a CPU.

        The pool only helps once the labels are learned. That takes longer with many labels, and
        without the rotation task.
        """
        images = super().cpu_images(task) + 620 * len(task.labeled)
        return min(images if task.turns == "predict" else 2 * images, 1_900_000)

    def _labeled_batch_size(self, task: Task) -> int:
        # A CPU takes few steps, so it needs larger batches to get through many labels.
        largest = 192 if runtime.on_cpu() else 64
        size = self.batch_size or int(np.clip(len(task.labeled) // 10, 64, largest))
        # Without the rotation task, its part of the step goes to the labels.
        return size if task.turns == "predict" else size + self.turn_batch_size
