"""ProSub (Wallin et al., ECCV 2024).

Known images lie close to the subspace that the class means span. Two Beta distributions of that
closeness s, one for known and one for unknown images, give each pool image its chance of being
known. A draw from it decides whether the image is pseudo-labeled and pulled in, or pushed out.
"""

from dataclasses import dataclass

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import beta
from jaxtyping import Array, Float

from jaxossl import augment
from jaxossl.errors import InputError
from jaxossl.methods import losses, optimizers
from jaxossl.methods.shared.features import feature_width
from jaxossl.models.heads import Linear
from jaxossl.models.network import Model, Outputs
from jaxossl.scores.detectors import Scores
from jaxossl.settings import Fraction
from jaxossl.storage import storable
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms
from jaxossl.vectors import unit

WARM_UP = 50_000 / 2**19  # of the run, before the subspace enters the loss
FIRST_BETAS = (10, 2), (2, 10)  # (α, β) of known, then of unknown images


@dataclass(frozen=True, kw_only=True)
class ProSub(Method):
    """Defaults follow the authors' CIFAR-10 run.

    Attributes:
        known_share: The prior π that a pool image is known.
        decay: After the warm-up, the learning rate follows this share of a quarter cosine wave.
    """

    paper_steps = 2**19

    batch_size: int = 64
    unlabeled_batch_size: int = 448
    rate: float = 0.03
    decay: Fraction = 7 / 8
    weight_decay: float = 5e-4
    threshold: Fraction = 0.95
    self_supervision_weight: float = 10.0
    known_share: Fraction = 0.5

    def stages(self, task: Task) -> list[Stage]:
        if (width := feature_width(task)) <= task.classes:
            raise InputError(
                f"prosub needs more features than classes, but the backbone gives {width} for "
                f"{task.classes} classes, whose means would span them all. Choose a wider backbone."
            )
        views = {"weak": augment.weak, "strong": augment.strong}
        return [
            Stage(
                streams=(
                    Stream("labeled", self.batch_size, {"labeled": augment.weak}),
                    Stream("pool", self.unlabeled_batch_size, views),
                ),
                heads={"logits": Linear(task.classes), "projection": Linear(width)},
                loss=self.loss,
                optimizer=optimizers.sgd(self.rate, self.weight_decay, self.schedule),
                begin=lambda run: run.memory.update(
                    means=np.zeros((task.classes, width), np.float32),
                    betas=np.array(FIRST_BETAS, np.float32),
                ),
            )
        ]

    def schedule(self, progress: Array) -> Array:
        return jnp.cos(self.decay * jnp.pi / 2 * jnp.maximum(progress - WARM_UP, 0) / (1 - WARM_UP))

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        labeled, weak, strong = net(batch["labeled"], batch["weak"], batch["strong"])
        labels, basis = batch.labels["labeled"], basis_of(memory["means"])
        s = closeness(weak["features"], basis)
        known = jax.random.uniform(batch.key, s.shape) < self.p_known(s, memory["betas"], 0.1)

        target = jax.lax.stop_gradient(unit(weak["features"]))
        cosine = (unit(strong["projection"]) * target).sum(axis=-1)
        pseudo = losses.pseudo_label(weak["logits"], strong["logits"], self.threshold)
        started = batch.progress > WARM_UP
        terms = {
            "supervised": losses.cross_entropy(labeled["logits"], labels).mean(),
            "self_supervision": self.self_supervision_weight * (1 - cosine).mean(),
            "pseudo_label": started * (known * pseudo).mean(),
            "subspace": started * jnp.where(known, -s, s).mean(),
        }

        # One step of expectation maximisation, in which the labeled images count as known.
        p, labeled_s = self.p_known(s, memory["betas"], 1e-8), closeness(labeled["features"], basis)
        known_fit = fit_beta(jnp.append(labeled_s, s), jnp.append(jnp.ones_like(labeled_s), p))
        members = jax.nn.one_hot(labels, len(memory["means"])).T
        counts = members.sum(axis=1, keepdims=True)
        means = members @ labeled["features"] / jnp.maximum(counts, 1)
        fits = {
            "means": jnp.where(counts > 0, means, memory["means"]),
            "betas": jnp.stack([known_fit, fit_beta(s, 1 - p)]),
        }
        moved = {name: losses.moving_average(memory[name], fits[name], batch.step) for name in fits}
        return terms, memory | jax.lax.stop_gradient(moved)

    def p_known(self, s: Array, betas: Float[Array, "2 2"], epsilon: float) -> Array:
        """`epsilon` makes an image unknown where both densities are low."""
        known, unknown = (beta.pdf(_inside(s), *parameters) for parameters in betas)
        known, unknown = self.known_share * known, (1 - self.known_share) * unknown
        return known / (known + unknown + epsilon)

    def finish(self, run: Round) -> Verdict:
        return Verdict(detector=OutsideSubspace(np.asarray(basis_of(run.memory["means"]))))


def basis_of(means: Float[Array, "classes width"]) -> Float[Array, "width classes"]:
    return jnp.linalg.qr(means.T)[0]


def closeness(features: Float[Array, "batch width"], basis: Array | np.ndarray) -> Scores:
    """The paper's s: the cosine of the angle between the features and the subspace."""
    inside = jnp.matmul(unit(features), basis, precision="highest")
    return jnp.sqrt(jnp.square(inside).sum(axis=-1) + 1e-12)  # which has a gradient at 0


def fit_beta(s: Array, weights: Array) -> Float[Array, " 2"]:
    """The (α, β) with the weighted mean and variance of `s`, or (1, 1) without any weight."""
    s, total = _inside(s), weights.sum()
    mean = jnp.average(s, weights=weights)
    variance = jnp.maximum(jnp.average(jnp.square(s - mean), weights=weights), 1e-6)
    count = jnp.maximum(mean * (1 - mean) / variance - 1, 1e-3)
    return jnp.where(total > 0, count * jnp.stack([mean, 1 - mean]), 1.0)


def _inside(s: Array) -> Array:
    """A Beta density can be infinite at 0 and 1."""
    return jnp.clip(s, 1e-6, 1 - 1e-6)


@storable
@flax.struct.dataclass
class OutsideSubspace:
    """1 − s, for the subspace with this orthonormal `basis`."""

    basis: Float[np.ndarray, "width classes"]

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        return 1 - closeness(outputs["features"], self.basis)
