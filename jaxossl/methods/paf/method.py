"""PAF: perturbation-aware filtering (Han and Jiang, CVPR 2026).

Stage 1 learns from labels, the consistency of a projection h, and rotation. Stage 2 keeps the pool
images whose instability R(x) = Σ_k ‖h(x) − h(x_k)‖² / (K d) lies under Otsu's threshold, and adds
pseudo-labels on them. docs/paf.md explains the settings that choose between readings of the paper.
"""

from dataclasses import dataclass, replace
from typing import Literal

import jax.numpy as jnp
import numpy as np

from jaxossl import augment
from jaxossl.calibration.otsu import otsu
from jaxossl.methods import losses, optimizers
from jaxossl.methods.paf.detector import Instability, Perturbation, Representation, Statistic
from jaxossl.methods.shared.rotation import ROTATION
from jaxossl.models.heads import Linear, Mlp
from jaxossl.settings import Fraction, Positive
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms


@dataclass(frozen=True, kw_only=True)
class Paf(Method):
    """The paper's symbols: `views` is K_a, `gamma` is γ and `threshold` is α."""

    paper_steps = 250_000

    batch_size: int = 64
    unlabeled_batch_size: int = 128
    rate: Positive | None = None  # learning rate: 0.02 for Muon, the paper's 0.03 for SGD
    weight_decay: float = 5e-4  # of SGD
    threshold: Fraction = 0.8
    temperature: Positive = 0.4
    views: int = 4
    gamma: Positive = 1.0
    # The paper's ablations.
    filter: bool = True
    statistic: Statistic = "instability"
    consistency_weight: float = 1.0
    rotation_weight: float = 1.0
    shared_head: bool = False
    # Where the paper can be read in several ways.
    space: Representation = "probabilities"
    perturbation: Perturbation = "affine"
    otsu_scale: Literal["linear", "log"] = "log"
    consistency_on: Literal["labeled", "kept"] = "labeled"
    # Departures that suit short runs.
    muon: bool = True  # in place of SGD
    glyph_views: bool = True  # affine views for images that cannot be flipped

    def stages(self, task: Task) -> list[Stage]:
        weak: augment.View = augment.weak
        strong: augment.View = augment.strong
        if self.glyph_views and not task.mirror and task.turns != "augment":
            weak, strong = task.light_and_heavy
        pair = {"first": weak, "second": weak}
        sgd = optimizers.sgd(self.rate or 0.03, self.weight_decay, optimizers.annealed)
        warm_up = Stage(
            name="warm-up",
            share=0.2,
            streams=(
                Stream("labeled", self.batch_size, pair),
                Stream("everything", self.batch_size, {"upright": weak}, passes=4),
            ),
            heads={
                "logits": Linear(task.classes),
                "projection": Mlp(128, 128),
                ROTATION: Linear(4, source="projection") if self.shared_head else Mlp(4, 128),
            },
            loss=self.loss,
            optimizer=optimizers.muon(self.rate or 0.02) if self.muon else sgd,
            begin=self.begin,
        )
        views = {"weak": weak, "strong": strong}
        if self.consistency_on == "kept":
            views["weak again"] = weak
        streams = (*warm_up.streams, Stream("kept", self.unlabeled_batch_size, views))
        filtered = replace(warm_up, name="filtered", share=0.8, streams=streams)
        return [warm_up, replace(filtered, refresh=self.refilter, rounds=10)]

    def begin(self, run: Round) -> None:
        ones = np.ones(run.task.size, np.float32)
        run.memory |= {"everything": ones, "kept": run.memory["pool"], "stability": ones}

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        rotated, rotations = augment.all_rotations(batch["upright"])
        images = {**batch.images, "upright": rotated}
        out = dict(zip(images, net(*images.values()), strict=True))

        one, other = ("weak", "weak again") if "weak again" in out else ("first", "second")
        consistency = jnp.square(out[one]["projection"] - out[other]["projection"])
        rotation = losses.cross_entropy(out["upright"][ROTATION], rotations)
        supervised = losses.cross_entropy(out["first"]["logits"], batch.labels["first"])
        terms = {
            "supervised": supervised.mean(),
            "consistency": self.consistency_weight * consistency.mean(),
            "rotation": self.rotation_weight * rotation.mean(),
        }
        if "strong" in out:
            weak, strong = out["weak"]["logits"], out["strong"]["logits"]
            weight = memory["stability"][batch.rows["weak"]] * batch.drawn["weak"]
            divergence = losses.sharpened_divergence(weak, strong, self.temperature)
            confident = losses.confident(weak, self.threshold)
            terms["pseudo_label"] = (weight * confident * divergence).mean()
        return terms, memory

    def refilter(self, run: Round) -> None:
        """Keep the images with R < γτ, and weigh them by 1 − minmax R."""
        log_r = run.score(run.sample, self.detector(run.task)).astype(float)
        r = np.exp(log_r)
        tau = np.exp(otsu(log_r)) if self.otsu_scale == "log" else otsu(r)
        kept = r < self.gamma * tau if self.filter else np.ones(len(r), bool)
        run.memory["kept"] = run.task.spread(run.sample, kept)
        run.memory["stability"] = run.task.spread(run.sample, 1 - (r - r.min()) / (np.ptp(r) or 1))
        run.log["kept_share"] = kept.mean()

    def detector(self, task: Task) -> Instability:
        return Instability(self.statistic, self.space, self.perturbation, self.views, task.mirror)

    def finish(self, run: Round) -> Verdict:
        return Verdict(detector=self.detector(run.task))
