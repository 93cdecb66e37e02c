"""Loss terms that several methods share. Targets never carry a gradient."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxossl.scores.confidence import max_softmax, own_and_rest

Logits = Float[Array, "batch classes"]
PerImage = Float[Array, " batch"]


def cross_entropy(logits: Logits, labels: Int[Array, " batch"]) -> PerImage:
    """Each image's cross-entropy against its label."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def soft_cross_entropy(logits: Logits, targets: Float[Array, "batch classes"]) -> PerImage:
    """Each image's cross-entropy against a distribution over the classes."""
    return optax.softmax_cross_entropy(logits, jax.lax.stop_gradient(targets))


def confident(logits: Logits, threshold: float) -> PerImage:
    """1 where the max-softmax reaches `threshold`, else 0."""
    return (max_softmax(logits) >= threshold).astype(logits.dtype)


def sharpened_divergence(teacher: Logits, student: Logits, temperature: float) -> PerImage:
    """KL(softmax(teacher / temperature) ‖ softmax(student))."""
    target = jax.nn.log_softmax(jax.lax.stop_gradient(teacher) / temperature)
    return (jnp.exp(target) * (target - jax.nn.log_softmax(student))).sum(axis=-1)


def ramp(progress: Array, length: float) -> Array:
    """Rises linearly from 0 to 1 over the first `length` of the stage."""
    return jnp.minimum(1.0, progress / length) if length > 0 else jnp.ones(())


def gaussian_ramp(progress: Array, length: float) -> Array:
    """Rises from e⁻⁵ to 1 over the first `length` of the stage (Laine and Aila, 2017)."""
    return jnp.exp(-5 * (1 - ramp(progress, length)) ** 2)


def moving_average(old: Array, new: Array, step: Array) -> Array:
    """An EMA of decay 0.999. Like the weights' EMA, it spans a tenth of the steps at most."""
    return old + jnp.maximum(0.001, 10 / (10 + step)) * (new - old)


def kept_mean(values: PerImage, kept: PerImage) -> Array:
    """The mean over the kept rows. `(kept * values).mean()` is smaller by the share kept."""
    return (kept * values).sum() / jnp.maximum(1, kept.sum())


def pseudo_label(teacher: Logits, student: Logits, threshold: float) -> PerImage:
    """FixMatch's term: cross-entropy against the teacher's top class, where it is confident."""
    return confident(teacher, threshold) * cross_entropy(student, teacher.argmax(axis=-1))


def binary_entropy(log_odds: Array) -> Array:
    """The entropy of each σ(log_odds)."""
    return optax.sigmoid_binary_cross_entropy(log_odds, jax.nn.sigmoid(log_odds))


def entropy_of_mean(logits: Logits) -> Array:
    """The entropy of the batch's mean prediction. It is greatest when all outputs get used."""
    log_mean = jax.nn.logsumexp(jax.nn.log_softmax(logits), axis=0) - jnp.log(len(logits))
    return -(jnp.exp(log_mean) * log_mean).sum()


def one_vs_all(inlier_log_odds: Logits, labels: Int[Array, " batch"]) -> PerImage:
    """The true class's detector should accept, and the most mistaken other one should reject."""
    true, others = own_and_rest(inlier_log_odds, labels)
    return jax.nn.softplus(-true) + jax.nn.softplus(others.max(axis=-1))


def draw_among(key: Array, allowed: Bool[Array, "batch choices"]) -> Int[Array, " batch"]:
    """For each row, one of its allowed columns, all equally likely."""
    return jnp.where(allowed, jax.random.uniform(key, allowed.shape), -1).argmax(axis=-1)
