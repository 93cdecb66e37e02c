"""CSI (Tack et al., 2020, arXiv:2007.08176) as a filter in front of Pseudo-Label.

Contrastive training on the labeled images treats an image's rotations as other images, and its
score screens the pool. WAD's appendix compares with this pair but does not say how it is joined:
the split at Otsu's threshold is ours.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxossl import augment
from jaxossl.calibration.otsu import otsu
from jaxossl.methods import losses, optimizers
from jaxossl.methods.csi.detector import ShiftedContrast, encode_rotations
from jaxossl.methods.pseudolabel import PseudoLabel
from jaxossl.methods.shared.contrastive import two_view_loss
from jaxossl.methods.shared.rotation import ROTATION
from jaxossl.models.heads import Linear, Mlp
from jaxossl.models.network import Model
from jaxossl.models.tiles import map_batches
from jaxossl.settings import Positive
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms

CONTRASTIVE_STEPS = 391_000  # 1,000 epochs of CIFAR


@dataclass(frozen=True, kw_only=True)
class Csi(Method):
    """The settings are CSI's; the second stage has Pseudo-Label's defaults.

    Attributes:
        views: The crops that the score averages over. Scoring costs 4 · `views` passes per image.
    """

    paper_steps = CONTRASTIVE_STEPS + PseudoLabel.paper_steps

    batch_size: int = 128
    rate: float = 1.0
    temperature: Positive = 0.5
    views: int = 10

    def stages(self, task: Task) -> list[Stage]:
        size = min(self.batch_size, len(task.labeled))
        pair = {"first": _rotated_crops, "second": _rotated_crops}
        contrastive = Stage(
            name="contrastive",
            share=CONTRASTIVE_STEPS,
            streams=(Stream("labeled", size, pair, passes=4),),
            heads={"projection": Mlp(128), ROTATION: Linear(4)},
            loss=self.loss,
            optimizer=optimizers.lars(self.rate),
            average=0,
        )
        [plain] = PseudoLabel().stages(task)
        labeled, pool = plain.streams
        filtered = replace(
            plain,
            name="filtered",
            share=PseudoLabel.paper_steps,
            streams=(labeled, replace(pool, source="kept")),
            inherit=False,
            begin=self.screen_pool,
        )
        return [contrastive, filtered]

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        first, second = net(batch["first"], batch["second"])
        rows = jnp.tile(batch.rows["first"], 4)
        rotations = jnp.arange(4).repeat(len(batch.rows["first"]))
        # Rows are drawn with replacement, and an image must not repel its own copy.
        same = (rows[:, None] == rows) & (rotations[:, None] == rotations)
        contrast = two_view_loss(first["projection"], second["projection"], self.temperature, same)
        logits = jnp.vstack([first[ROTATION], second[ROTATION]])
        rotation = losses.cross_entropy(logits, jnp.tile(rotations, 2))
        return {"contrastive": contrast, "rotation": rotation.mean()}, memory

    def screen_pool(self, run: Round) -> None:
        task, encoder = run.task, run.finished["contrastive"]
        reference = map_batches(
            _encode, task.take, task.labeled, encoder, passes=4 * self.views, views=self.views
        )
        run.archive["projections"], run.archive["turn_logits"] = reference
        inlier = -run.score(run.sample, self.detector(run))
        run.memory["kept"] = task.spread(run.sample, inlier > otsu(inlier))

    def detector(self, run: Round) -> ShiftedContrast:
        reference = run.archive["projections"], run.archive["turn_logits"]
        return ShiftedContrast(run.finished["contrastive"], *reference, self.views)

    def finish(self, run: Round) -> Verdict:
        return Verdict(detector=self.detector(run))


def _rotated_crops(key: Array, images: Array, *, mirror: bool) -> Array:
    """All four rotations, each with its own crop. A flip comes first, or it would change them."""
    flip, crop = jax.random.split(key)
    rotated, _ = augment.all_rotations(augment.flip(flip, images, mirror=mirror))
    return augment.contrastive(crop, rotated, mirror=False)


def _encode(images: Array, index: Array, encoder: Model, views: int) -> tuple[Array, Array]:
    return encode_rotations(encoder, images, views)
