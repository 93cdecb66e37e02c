"""Scores read off one row of logits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Logits = Float[Array, "*batch classes"]
Scores = Float[Array, "*batch"]


def own_and_rest(logits: Logits, labels: Int[Array, "*batch"]) -> tuple[Scores, Logits]:
    """The logit of each label, and all logits with that one at −∞."""
    is_own = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    return jnp.where(is_own, logits, 0).sum(axis=-1), jnp.where(is_own, -jnp.inf, logits)


def margin(logits: Logits) -> Scores:
    """The top logit minus the runner-up. Lower means more likely unknown."""
    top, rest = own_and_rest(logits, logits.argmax(axis=-1))
    return top - rest.max(axis=-1)


def max_softmax(logits: Logits) -> Scores:
    """The largest softmax value. Lower means more likely unknown."""
    return jax.nn.softmax(logits).max(axis=-1)


def max_softmax_score(logits: Logits) -> Scores:
    """log((1 − p)/p) for the largest softmax value p. Higher means more likely unknown.

    It ranks images as 1 − p does, but float32 does not round the confident ones into ties.
    """
    top, rest = own_and_rest(logits, logits.argmax(axis=-1))
    return jax.nn.logsumexp(rest, axis=-1) - top


def energy(logits: Logits) -> Scores:
    """−logsumexp of the logits. Higher means more likely unknown."""
    return -jax.nn.logsumexp(logits, axis=-1)


top_probability, doubt = max_softmax, max_softmax_score  # other public names for the same functions
