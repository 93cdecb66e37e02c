"""WAD's decomposition of the semi-supervised error, and its bounds: section 5.2 of the appendix.

T is the images of known classes, O the unknown ones, and M their total. The loss is the
appendix's ℓ = ‖p − onehot‖, times each image's weight w. These are diagnostics: they need the
pool's true labels, which training never sees.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxossl.theory.bound import Bound, at_most
from jaxossl.theory.jacobians import Function
from jaxossl.theory.norms import norm, root

MAX_LOSS = math.sqrt(2)
MAX_WEIGHTED_LOSS = 2 * MAX_LOSS  # H, since w ≤ 2


class TrainingSet(NamedTuple):
    """The labeled and the unlabeled images together, as the student saw them.

    Attributes:
        logits: The student's.
        pseudo_labels: What each image was trained towards; its label if it has one.
        weights: In [0, 2]; 1 for a labeled image.
        true_labels: Negative for an image of an unknown class.
    """

    logits: Float[Array, "images classes"]
    pseudo_labels: Int[Array, " images"]
    weights: Float[Array, " images"]
    true_labels: Int[Array, " images"]


class Errors(NamedTuple):
    """With A and V the sums of w·ℓ(pseudo-label)/M over T and over O."""

    risk: Array  # R, the mean over T of w·ℓ(true label)
    training: Array  # A + V
    invasion: Array  # V
    pseudo_labeling: Array  # |R − A|
    ssl: Array  # |R − A − V|


class Eq17Terms(NamedTuple):
    """The three terms of Eq. 17. Their sum does not bound the SSL error, in either form."""

    anchor: Array
    invasion: Array
    sampling: Array


def l2_loss(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """‖softmax(logits) − onehot(labels)‖, which is at most √2."""
    own = jnp.arange(logits.shape[-1]) == jnp.expand_dims(labels, -1)
    others = jnp.where(own, 0, jax.nn.softmax(logits))
    # 1 − p is the sum of the others; the subtraction would round to 0 at a large margin.
    return norm(jnp.where(own, others.sum(axis=-1, keepdims=True), others))


def anchor_distance(cosine: Array) -> Array:
    """D = √(2 − 2ξ), the distance between unit vectors of cosine ξ (Eq. 11)."""
    return root(2 - 2 * cosine)


def error_decomposition(data: TrainingSet) -> Errors:
    """The errors that Eqs. 7 and 8 name."""
    seen = data.true_labels >= 0
    trained = data.weights * l2_loss(data.logits, data.pseudo_labels)
    risk = jnp.mean(data.weights * l2_loss(data.logits, data.true_labels), where=seen)
    on_seen, invasion = jnp.mean(trained * seen), jnp.mean(trained * ~seen)
    training = on_seen + invasion
    return Errors(risk, training, invasion, jnp.abs(risk - on_seen), jnp.abs(risk - training))


def risk_bound(data: TrainingSet, held_out_losses: Float[Array, " held_out"]) -> Bound:
    """Eq. 7: the mean held-out w·ℓ ≤ generalisation gap + training error + SSL error."""
    errors, held_out = error_decomposition(data), jnp.mean(held_out_losses)
    gap = jnp.abs(held_out - errors.risk)
    return Bound(held_out, gap + errors.training + errors.ssl, _is_well_formed(data))


def ssl_error_split(data: TrainingSet) -> Bound:
    """Eq. 8: SSL error ≤ pseudo-labeling error + invasion error."""
    errors = error_decomposition(data)
    return Bound(errors.ssl, errors.pseudo_labeling + errors.invasion, _is_well_formed(data))


def invasion_bound(data: TrainingSet, *, printed: bool = False) -> Bound:
    """Eq. 16: V ≤ w̄|O|H/(2M). `printed` gives its last line, which is twice that."""
    unknown_weight = jnp.mean(data.weights * (data.true_labels < 0))
    bound = unknown_weight * (MAX_WEIGHTED_LOSS if printed else MAX_LOSS)
    return Bound(error_decomposition(data).invasion, bound, _is_well_formed(data))


def ssl_error_bound(data: TrainingSet) -> Bound:
    """SSL error ≤ R|O|/M + (√2/M)·(the weight of all wrong pseudo-labels), in place of Eq. 17.

    Every pseudo-label of an unknown image is wrong.
    """
    errors = error_decomposition(data)
    wrong_weight = jnp.mean(data.weights * (data.pseudo_labels != data.true_labels))
    bound = jnp.mean(errors.risk * (data.true_labels < 0)) + MAX_LOSS * wrong_weight
    return Bound(errors.ssl, bound, _is_well_formed(data))


def eq17_terms(
    data: TrainingSet,
    cosines: Float[Array, " images"],
    loss_constant: ArrayLike,
    posterior_constant: ArrayLike,
    *,
    gamma: float = 0.05,
    printed: bool = False,
) -> Eq17Terms:
    """The terms of Eq. 17, as Eqs. 12 to 16 yield them, or as `printed`.

    Args:
        data: The training set.
        cosines: ξ, each image's top cosine with an anchor in the teacher's space.
        loss_constant: λ, as from `loss_lipschitz`.
        posterior_constant: μ, a Lipschitz constant of the true class posterior in the teacher's
            space. It cannot be measured, so it is your assumption.
        gamma: The claim is made with probability 1 − gamma.
        printed: The appendix's constants.
    """
    seen = data.true_labels >= 0
    distance = jnp.mean(anchor_distance(cosines), where=seen)
    posterior = posterior_constant * MAX_WEIGHTED_LOSS * data.logits.shape[-1]
    if printed:
        anchor = math.sqrt(2) * distance * (loss_constant + posterior)
        spread = 2 * jnp.log(1 / gamma)
    else:
        anchor = distance * (2 * loss_constant + posterior)
        spread = jnp.log(2 / gamma) / 2
    sampling = MAX_WEIGHTED_LOSS * jnp.sqrt(spread / seen.sum())
    return Eq17Terms(anchor, invasion_bound(data, printed=printed).bound, sampling)


def anchor_loss_bound(
    logits: Function, x: Array, anchors: Array, labels: Array, loss_constant: ArrayLike
) -> Bound:
    """ℓ(x, y) ≤ ℓ(a, y) + λ‖x − a‖, in place of Eq. 14. The distance is between inputs.

    Valid if the probabilities at x and at its anchor a are no further apart than λ allows.
    """
    here, there = logits(x), logits(anchors)
    reach = loss_constant * norm(x - anchors, batch_axes=here.ndim - 1)
    moved = norm(jax.nn.softmax(here) - jax.nn.softmax(there))
    return Bound(l2_loss(here, labels), l2_loss(there, labels) + reach, at_most(moved, reach))


def _is_well_formed(data: TrainingSet) -> Array:
    classes = data.logits.shape[-1]
    in_range = (data.weights >= 0) & (data.weights <= 2) & (data.true_labels < classes)
    in_range &= (data.pseudo_labels >= 0) & (data.pseudo_labels < classes)
    return jnp.all(in_range) & jnp.any(data.true_labels >= 0) & jnp.isfinite(data.logits).all()
