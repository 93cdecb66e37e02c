"""WAD: weight-aware distillation (Du et al., ICCV 2023).

A teacher learns embeddings without labels. Each pool image takes the class of its nearest labeled
image there, and the weight p − q: by how much that class beats the next. A student learns from
both. Between its rounds, the pool images that it fits best join the labeled ones for good.
"""

import fractions
import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import scipy.special
from jaxtyping import Array

from jaxossl import augment, runtime
from jaxossl.augment.glyphs import redraw
from jaxossl.augment.views import half_and_half
from jaxossl.errors import InputError
from jaxossl.methods import losses, optimizers
from jaxossl.methods.shared.contrastive import simclr_stage
from jaxossl.methods.shared.noisy_input import small_shift
from jaxossl.methods.shared.promotion import promote
from jaxossl.methods.wad import anchors, teacher
from jaxossl.models import whitening
from jaxossl.models.backbones import build_backbone
from jaxossl.models.heads import Linear
from jaxossl.models.network import Model, Variables
from jaxossl.models.wideresnet import WideResNet
from jaxossl.settings import Fraction, Positive
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms

PROMOTIONS = "promotions.safetensors"
TEACHER_SHARE = 0.7  # of a short run's steps
MOST_TEACHER_STEPS = 120_000  # of a protocol's default run on an accelerator


def pseudo_labels(
    embeddings: np.ndarray, anchor_embeddings: np.ndarray, anchor_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's pseudo-label ŷ and its weight w.

    ŷ is the class of the nearest anchor, or labeled image, by cosine. With p that cosine and q the
    highest to any other class, w is p − q. That is the paper's p·(1 − q/p), and holds at p = 0 too.
    """
    label, p, q = anchors.search(embeddings, anchor_embeddings, anchor_labels)
    return label, p - q


def student_loss(
    labeled_logits: Array, labels: Array, pool_logits: Array, targets: Array, weights: Array
) -> Terms:
    return {
        "supervised": losses.cross_entropy(labeled_logits, labels).mean(),
        "distillation": (weights * losses.cross_entropy(pool_logits, targets)).mean(),
    }


def promotion_count(pool_size: int, after_round: int, alpha: float, decay_rounds: int) -> int:
    """⌊α₀ (1 − i/I)² |U|⌋ in exact arithmetic, as rounding could lose an image."""
    left = fractions.Fraction(max(0, decay_rounds - after_round), decay_rounds)
    return math.floor(fractions.Fraction(str(alpha)) * left**2 * pool_size)


def best_fitted(logits: np.ndarray, targets: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` lowest cross-entropies; of equal ones, the first."""
    # In float32, the loss of every image that the student is sure of would round to 0.
    log_p = scipy.special.log_softmax(logits.astype(np.float64), axis=1)
    return np.argsort(-log_p[np.arange(len(targets)), targets], kind="stable")[:count]


@dataclass(frozen=True, kw_only=True)
class Wad(Method):
    """`alpha` is the paper's α₀ and `decay_rounds` its I. docs/wad.md explains every setting."""

    teacher: str | None = None
    teacher_loss: Literal["simclr", "nce"] = "simclr"
    teacher_backbone: str | None = None
    teacher_epochs: int = 700
    temperature: Positive | None = None
    alpha: Fraction = 0.1
    decay_rounds: int = 5
    round_steps: int = 1500
    embed: Literal["plain", "random"] = "plain"
    score: Literal["teacher", "softmax"] = "teacher"
    # Departures that suit short runs. The wad/cifar* configs have the paper's values.
    batch_size: int = 64
    muon: bool = True
    views: Literal["suited", "paper"] = "suited"
    whiten: bool = False
    average: Fraction = 0.99  # the decay of the student's EMA
    warm_start: bool = True

    def stages(self, task: Task) -> list[Stage]:
        if task.classes < 2 or not np.bincount(task.labels[task.labeled], None, task.classes).all():
            raise InputError(
                "wad weighs an image by the gap between its two nearest classes. "
                "Label at least two classes, with at least one image each."
            )
        if self.teacher is not None:
            teacher.load(self.teacher, task)  # so that a wrong one fails before the run starts
            return [self.student_stage(task)]
        return [self.teacher_stage(task), self.student_stage(task)]

    def cpu_images(self, task: Task) -> int:
        return 700_000

    def protocol_steps(self, task: Task, in_full: bool) -> int:
        teaching = 0 if self.teacher else self.teacher_epochs * max(1, task.size // self.batch_size)
        teaching = teaching if in_full else min(teaching, MOST_TEACHER_STEPS)
        return teaching + (self.decay_rounds + 1) * self.round_steps

    def teacher_view(self, task: Task) -> augment.View:
        return redraw if self.views == "suited" and not task.mirror else teacher.paper_view

    def teacher_stage(self, task: Task) -> Stage:
        large = isinstance(task.backbone, WideResNet) and not runtime.on_cpu()
        backbone = self.teacher_backbone or ("resnet-18" if large else None)
        temperature = self.temperature or (0.5 if self.teacher_loss == "simclr" else 0.07)
        published = teacher.paper_optimizer(self.teacher_epochs)
        stage = simclr_stage(
            name="teacher",
            share=TEACHER_SHARE,
            batch_size=self.batch_size,
            view=self.teacher_view(task),
            temperature=temperature,
            projection_size=teacher.PROJECTION_SIZE,
            optimizer=optimizers.muon() if self.muon else published,
            backbone=build_backbone(backbone) if backbone else None,
        )
        if self.views == "paper" and (backbone or not task.pretrained):
            stage = replace(stage, start=teacher.paper_scaling)
        return teacher.with_memory_bank(stage, temperature) if self.teacher_loss == "nce" else stage

    def student_stage(self, task: Task) -> Stage:
        if self.whiten and (task.pretrained or math.prod(task.image_shape) > whitening.MOST_VALUES):
            raise InputError(
                f"whiten=true needs an untrained backbone and at most {whitening.MOST_VALUES:,} "
                f"values an image; these have shape {task.image_shape}. Give --set whiten=false."
            )
        rounds, paper = self.decay_rounds + 1, self.views == "paper"
        view = small_shift if paper else half_and_half(*task.light_and_heavy)
        scaling = whitening.Whiten if self.whiten else whitening.NoisyStandardise
        return Stage(
            name="student",
            share=1 - TEACHER_SHARE,
            ceiling=rounds * self.round_steps,
            streams=(
                Stream("labeled", self.batch_size, {"labeled": view}),
                Stream("remaining", self.batch_size, {"pool": view}),
            ),
            heads={"logits": Linear(task.classes)},
            scaling=scaling(noise=0.15 if paper else 0.0),
            loss=self.loss,
            optimizer=optimizers.muon()
            if self.muon
            else optimizers.restarting(optimizers.adam(5e-4), rounds),
            average=self.average,
            inherit=False,
            start=self.start,
            begin=self.begin,
            refresh=self.next_round,
            rounds=rounds,
            shortest_round=1,
        )

    def start(self, variables: Variables, run: Round) -> Variables:
        """Take over the teacher's backbone and input scaling, where the student's are alike."""
        if self.teacher is not None:  # from here on, checkpoints hold it
            run.archive["teacher"] = teacher.load(self.teacher, run.task)
        teacher_model = teacher_of(run)
        alike = teacher_model.network.backbone == run.task.backbone and not self.whiten
        if not (self.warm_start and alike):
            return variables
        trained = teacher_model.variables
        return {
            kind: {name: trained[kind].get(name, own) for name, own in parts.items()}
            for kind, parts in variables.items()
        }

    def begin(self, run: Round) -> None:
        task = run.task
        pool = np.setdiff1d(np.flatnonzero(task.labels < 0), task.declared_unknown)
        run.memory |= {
            "remaining": task.spread(pool),
            "guesses": np.zeros(task.size, np.int32),
            "weights": np.zeros(task.size, np.float32),
        }
        run.archive["promoted after"] = np.zeros(task.size, np.int32)

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        (labeled,), (pool,) = net(batch["labeled"]), net(batch["pool"])
        targets, weights = (memory[name][batch.rows["pool"]] for name in ("guesses", "weights"))
        labels = batch.labels["labeled"]
        return student_loss(labeled["logits"], labels, pool["logits"], targets, weights), memory

    def next_round(self, run: Round) -> None:
        """Promote after the round just ended, then label and weigh what remains of the pool."""
        memory, task = run.memory, run.task
        if run.index == 0 or self.embed == "random":
            view = augment.plain if self.embed == "plain" else self.teacher_view(task)
            outputs = run.scan(np.arange(task.size), view, teacher_of(run))
            run.archive["embeddings"] = outputs["projection"]
        if run.index > 0:
            self.promote_best(run)
        z, labeled = run.archive["embeddings"], np.flatnonzero(memory["labeled"])
        pool = np.flatnonzero(memory["remaining"])
        memory["weights"] = np.zeros(task.size, np.float32)
        if len(pool):
            targets, weights = pseudo_labels(z[pool], z[labeled], memory["labels"][labeled])
            memory["guesses"][pool], memory["weights"][pool] = targets, weights
            run.log["mean_weight"] = weights.mean()

    def promote_best(self, run: Round) -> None:
        """The images whose teacher's label the student fits best keep that label."""
        pool, targets = np.flatnonzero(run.memory["remaining"]), run.memory["guesses"]
        if count := promotion_count(len(pool), run.index, self.alpha, self.decay_rounds):
            best = pool[best_fitted(run.scan(pool)["logits"], targets[pool], count)]
            run.memory["remaining"][best], run.archive["promoted after"][best] = 0, run.index
        promoted = np.flatnonzero(run.archive["promoted after"])
        promote(run, promoted, targets[promoted])

    def finish(self, run: Round) -> Verdict:
        task, teacher_model = run.task, teacher_of(run)
        # The table holds the user's labeled images first, the held-out ones among them.
        pool = slice(len(task.labeled) + len(task.held_out) + task.hidden_copies, None)
        rounds, labels = run.archive["promoted after"][pool], run.memory["labels"][pool]
        rows = np.flatnonzero(rounds)
        files = {
            teacher.FILE: teacher.as_file(teacher_model, task.image_shape),
            PROMOTIONS: {"row": rows, "round": rounds[rows], "label": labels[rows]},
        }
        if self.score == "softmax":
            return Verdict(files=files)
        # Promoted images are left out. As anchors they would score as known, even if they are not.
        known = run.scan(task.labeled, model=teacher_model, exact=True)["projection"]
        return Verdict(detector=anchors.AnchorDistance(teacher_model, known), files=files)


def teacher_of(run: Round) -> Model:
    return run.finished.get("teacher") or run.archive["teacher"]
