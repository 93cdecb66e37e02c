"""Sieve: self-training behind a filter that is fitted to labeled images hidden in the pool.

Each round, the moving average of the network scans part of the pool. It gives every image a chance
u of being unknown (scores/screening.py), a sharpened label q and a weight w. Between rounds,

    loss = CE(labeled) + CE(turn) + 2t·mean(w · CE(q, p)) + mean BCE(unknown logit; u),

where t goes from 0 to 1 over the run. The held-out images enter no loss, so they stand for test
images. docs/sieve.md has the reasons.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import softmax

from jaxossl import augment, runtime
from jaxossl.calibration.pool_cutoff import few_labels_cutoff
from jaxossl.calibration.share import estimate_share
from jaxossl.methods import losses, optimizers
from jaxossl.methods.sieve.detector import Arrays, ScreenThenDoubt
from jaxossl.methods.sieve.screening import FEW, Screening, screen
from jaxossl.models.heads import Linear
from jaxossl.settings import Fraction, Positive
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Rows, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms

FOREIGN_SHARE = 0.93  # above this, too little of the pool is known to learn from
FOREIGN = (
    "Nearly the whole pool looks unlike the labeled images, so the classifier was trained on the "
    "labels alone. Either the pool holds no known class, or it comes from another camera or "
    "pipeline than the labels. In that case, label some images from the pool itself."
)
UNGUIDED = (
    "These images have no upright to learn from, and few labels, so pseudo-labels could do harm. "
    "The classifier was trained on the labels alone; the pool served to find unknown images."
)
SCANNED_LABELS = 4096


@dataclass(frozen=True, kw_only=True)
class Sieve(Method):
    """Attributes:
    batch_size: Of labeled images: 64, and up to 192 in a CPU's short run over many labels.
    unlabeled_weight: Of the pseudo-labels at the end of the run. It rises from 0.
    warm_up: The share of the run before the first screening.
    threshold: The confidence that a pseudo-label needs, unless the pool's mean is lower.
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
        """A tenth of each class, and up to a fifth where labels are few."""
        share = np.clip(120 / counts.sum(), 0.1, 0.2)
        return np.maximum(np.floor(counts * share + 1e-9).astype(int), counts >= 4)

    def cpu_images(self, task: Task) -> int:
        """The pool only starts to help once the labels are learned, which takes longer for many,
        and without the rotation task."""
        images = super().cpu_images(task) + 620 * len(task.labeled)
        return min(images if task.turns == "predict" else 2 * images, 1_900_000)

    def stages(self, task: Task) -> list[Stage]:
        light, heavy = task.light_and_heavy
        most = 192 if runtime.on_cpu() else 64
        size = self.batch_size or int(np.clip(len(task.labeled) // 10, 64, most))
        if task.turns != "predict":  # without the rotation task, its images go to the labels
            size += self.turn_batch_size
        streams = [
            Stream("labeled", (size + 1) // 2, {"light": light}),
            Stream("labeled", (size + 1) // 2, {"heavy": heavy}),
            Stream("screened", self.unlabeled_batch_size, {"pool": heavy}),
        ]
        if task.turns == "predict":
            streams.append(Stream("pool", self.turn_batch_size, {"upright": light}))
        stage = Stage(
            streams=tuple(streams),
            heads={"logits": Linear(task.classes), "turn": Linear(4), "unknown": Linear(1)},
            loss=self.loss,
            optimizer=optimizers.muon(self.rate),
            average=0.98,
            begin=self.begin,
            refresh=self.refresh,
            rounds=25,
            shortest_round=5,
            longest_round=100,
        )
        return [stage]

    def begin(self, run: Round) -> None:
        task = run.task
        nothing, q = (
            np.zeros(task.size, np.float32),
            np.zeros((task.size, task.classes), np.float32),
        )
        run.memory["pool"] = task.spread(_unlabeled(task, task.pool))
        run.memory |= {"screened": nothing, "u": nothing, "w": nothing, "q": q}

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        views = [batch["light"], batch["heavy"], batch["pool"]]
        if "upright" in batch.images:
            turns = jax.random.randint(batch.key, (len(batch["upright"]),), 0, 4)
            views.append(augment.turn(batch["upright"], turns))
        light, heavy, pool, *turned = net(*views)

        labeled = jax.tree.map(lambda *parts: jnp.concatenate(parts), light, heavy)
        labels = jnp.concatenate([batch.labels["light"], batch.labels["heavy"]])
        u, w, q = (memory[name][batch.rows["pool"]] for name in "uwq")
        pseudo_label = w * losses.soft_cross_entropy(pool["logits"], q)
        unknown = optax.sigmoid_binary_cross_entropy(
            jnp.concatenate([labeled["unknown"], pool["unknown"]])[:, 0],
            jnp.concatenate([jnp.zeros(len(labels)), u]),
        )
        terms = {
            "supervised": losses.cross_entropy(labeled["logits"], labels).mean(),
            "pseudo_label": self.unlabeled_weight * batch.progress * pseudo_label.mean(),
            "unknown": batch.drawn["pool"].max() * unknown.mean(),  # 0 before the first screening
        }
        if turned:
            terms["turn"] = losses.cross_entropy(turned[0]["turn"], turns).mean()
        return terms, memory

    def refresh(self, run: Round) -> None:
        if run.progress < self.warm_up - 1e-6:
            return
        task, (light, _) = run.task, run.task.light_and_heavy
        # Until it has had targets, the unknown head is noise.
        head = float(run.memory["screened"].any())
        rows, pool, _, screening = _screen(
            run, lambda rows: _scaled_head(run.scan(rows, light), head)
        )
        u = np.where(np.isin(rows, task.declared_unknown), 1, screening.unknown)

        # Pull the pool's class mix towards the labels', which stops one class from taking over
        # early. The pull is bounded and fades, since the pool's true mix may be another.
        p, known = softmax(pool["logits"].astype(float), axis=1), 1 - u + 1e-9
        labeled_mix = np.bincount(task.labels[task.labeled]) / len(task.labeled)
        pull = labeled_mix / (np.average(p, 0, known) + 1e-9)
        p *= np.clip(pull, 0.5, 2) ** (1 - run.progress)
        top = p.max(axis=1) / p.sum(axis=1)
        confident = top >= min(self.threshold, np.average(top, 0, known))

        run.memory["q"] = task.spread(rows, softmax(np.log(p + 1e-30) / self.temperature, axis=1))
        # Squared, as an unknown image that is trained as known is hard to find again.
        run.memory["w"] = task.spread(rows, (1 - u) ** 2 * confident)
        run.memory["u"] = task.spread(rows, u)
        run.memory["screened"] = task.spread(rows, 1 - u / 2)
        run.log["unknown_share"] = u.mean()

    def finish(self, run: Round) -> Verdict:
        task = run.task

        def as_predicted(rows: Rows) -> Arrays:
            views = (augment.plain, _mirrored) if task.mirror else (augment.plain,)
            scans = [run.scan(rows, view, exact=True) for view in views]
            return jax.tree.map(lambda *x: np.mean(x, axis=0), *scans)

        rows, pool, held_out, screening = _screen(run, as_predicted)
        detector, u = screening.detector(pool), screening.unknown
        classes = pool["logits"].argmax(axis=1)
        bounds = estimate_share(screening.held_out, task.held_out_labels, screening.pool, classes)
        share = replace(bounds, estimate=float(np.clip(u.mean(), bounds.low, bounds.high)))
        foreign = share.estimate > FOREIGN_SHARE and share.low > 0.5
        looks_known = (task.labels[rows] < 0) & (u < 0.5) & (not foreign)
        cutoff = few_labels_cutoff(detector.score(held_out), detector.score(pool)[looks_known])

        unguided = task.turns != "predict" and len(task.held_out) < FEW
        if cutoff is None or not (foreign or unguided):
            return Verdict(detector=detector, cutoff=cutoff, share=share)
        return Verdict(
            detector=ScreenThenDoubt(run.model, detector, cutoff.threshold, task.mirror),
            cutoff=replace(cutoff, threshold=0.0),
            share=share,
            notes=(FOREIGN if foreign else UNGUIDED,),
            labels_only=True,
        )


def _unlabeled(task: Task, rows: Rows) -> Rows:
    """`rows` without held-out images. Where none are left, the labeled rows stand in."""
    rest = np.setdiff1d(rows, np.union1d(task.held_out, task.held_out_copies))
    return rest if len(rest) else task.labeled


def _screen(run: Round, scan: Any) -> tuple[Rows, Arrays, Arrays, Screening]:
    """Scan and screen this round's part of the pool; returns its rows and the outputs, too."""
    task = run.task
    rows = run.rng.permutation(np.union1d(_unlabeled(task, run.sample), task.declared_unknown))
    labels, most = task.labels[task.labeled], max(8, SCANNED_LABELS // task.classes)
    labeled = np.concatenate(
        [run.rng.permutation(task.labeled[labels == k])[:most] for k in range(task.classes)]
    )
    parts = labeled, task.held_out, rows
    outputs, ends = scan(np.concatenate(parts)), np.cumsum([len(part) for part in parts])
    known, held_out, pool = (
        {name: values[end - len(part) : end] for name, values in outputs.items()}
        for part, end in zip(parts, ends, strict=True)
    )
    return rows, pool, held_out, screen(known, task.labels[labeled], held_out, pool)


def _scaled_head(outputs: Arrays, factor: float) -> Arrays:
    return {**outputs, "unknown": factor * outputs["unknown"]}


def _mirrored(key: Any, images: jax.Array, *, mirror: bool) -> jax.Array:
    return images[:, :, ::-1]
