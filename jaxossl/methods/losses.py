"""Loss terms that several methods share. Targets never carry a gradient."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

Logits = Float[Array, "batch classes"]
PerImage = Float[Array, " batch"]


def cross_entropy(logits: Logits, labels: Int[Array, " batch"]) -> PerImage:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def soft_cross_entropy(logits: Logits, targets: Float[Array, "batch classes"]) -> PerImage:
    return optax.softmax_cross_entropy(logits, jax.lax.stop_gradient(targets))


def confident(logits: Logits, threshold: float) -> PerImage:
    """1 where the top probability reaches `threshold`, else 0."""
    return (jax.nn.softmax(logits).max(axis=-1) >= threshold).astype(logits.dtype)


def sharpened_divergence(teacher: Logits, student: Logits, temperature: float) -> PerImage:
    """KL(softmax(teacher / temperature) ‖ softmax(student))."""
    target = jax.nn.log_softmax(jax.lax.stop_gradient(teacher) / temperature)
    return (jnp.exp(target) * (target - jax.nn.log_softmax(student))).sum(axis=-1)


def ramp(progress: Array, length: float) -> Array:
    """Rises linearly from 0 to 1 over the first `length` of the stage."""
    return jnp.minimum(1.0, progress / length) if length > 0 else jnp.ones(())
