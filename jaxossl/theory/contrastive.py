"""What a contrastive loss says about mutual information: sections 1 and 2 of WAD's appendix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


class InformationBound(NamedTuple):
    """A lower bound on the mutual information between two views, which cannot itself be measured.

    Attributes:
        value: The mean contrastive loss.
        bound: In nats. It estimates an expectation, so it carries the sample's error.
        valid: Whether every loss is one that a softmax over the candidates can give. That the
            negatives were drawn independently is for the caller to ensure.
    """

    value: Float[Array, ""]
    bound: Float[Array, ""]
    valid: Bool[Array, ""]


def contrastive_loss(
    anchors: Float[Array, "*batch width"],
    candidates: Float[Array, "*batch candidates width"],
    temperature: float = 0.5,
) -> Float[Array, "*batch"]:
    """−log P(positive) for each anchor. Vectors have unit length; the positive comes first."""
    cosines = jnp.einsum("...d,...nd->...n", anchors, candidates, precision="highest")
    return -jax.nn.log_softmax(cosines / temperature)[..., 0]


def information_bound(
    losses: Float[Array, "*batch"], candidates: int, *, printed: bool = False
) -> InformationBound:
    """I ≥ log N − expected loss, for N candidates: the positive and independent negatives.

    `printed` gives the appendix's Eq. 1, loss/N, which rises as the encoder gets worse and is not
    a bound.
    """
    loss = jnp.mean(losses)
    bound = loss / candidates if printed else jnp.log(candidates) - loss
    return InformationBound(loss, bound, jnp.all(losses >= 0))


def pointwise_information(joint: Float[Array, "first second"]) -> Float[Array, "first second"]:
    """PMI = log p(a, b)/(p(a)p(b)), from a table of joint probabilities."""
    return jnp.log(joint / (joint.sum(axis=1, keepdims=True) * joint.sum(axis=0, keepdims=True)))


def positive_posterior(pmi: Float[Array, "*batch candidates"]) -> Float[Array, "*batch candidates"]:
    """The chance that each candidate is the positive, from its PMI with the anchor (Eq. 3).

    Adding a constant changes nothing, so the best cos/τ is PMI plus an offset for each anchor,
    and not proportional to PMI as Eq. 5 has it.
    """
    return jax.nn.softmax(pmi)
