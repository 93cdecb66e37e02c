"""Scores read off one row of logits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Logits = Float[Array, "*batch classes"]
Scores = Float[Array, "*batch"]


def _top_and_rest(logits: Logits) -> tuple[Scores, Logits]:
    is_top = jax.nn.one_hot(logits.argmax(axis=-1), logits.shape[-1], dtype=bool)
    return jnp.where(is_top, logits, 0).sum(axis=-1), jnp.where(is_top, -jnp.inf, logits)


def margin(logits: Logits) -> Scores:
    """The top logit minus the runner-up. Lower means more likely unknown."""
    top, rest = _top_and_rest(logits)
    return top - rest.max(axis=-1)


def top_probability(logits: Logits) -> Scores:
    """The largest softmax value. Lower means more likely unknown."""
    return jax.nn.softmax(logits).max(axis=-1)


def doubt(logits: Logits) -> Scores:
    """Log-odds against the top class. It ranks like 1 − max softmax, without rounding to 0."""
    top, rest = _top_and_rest(logits)
    return jax.nn.logsumexp(rest, axis=-1) - top


def energy(logits: Logits) -> Scores:
    """−logsumexp of the logits. Higher means more likely unknown."""
    return -jax.nn.logsumexp(logits, axis=-1)
