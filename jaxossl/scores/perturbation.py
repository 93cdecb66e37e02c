"""PAF's scores: how much a function's output moves when its input is perturbed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxossl.augment import View
from jaxossl.scores.confidence import margin, max_softmax

Function = Callable[[Array], Array]
Images = Float[Array, "batch height width channels"]
Views = Float[Array, "views batch height width channels"]
Scores = Float[Array, " batch"]


def fixed_views(view: View, images: Images, count: int, *, mirror: bool, seed: int = 0) -> Views:
    """`count` perturbations, the same for every image, so no score depends on its batch."""

    def perturb(key: Array, image: Array) -> Array:
        return view(key, image[None], mirror=mirror)[0]

    keys = jax.random.split(jax.random.key(seed), count)
    return jax.vmap(jax.vmap(perturb, (None, 0)), (0, None))(keys, images)


def instability(represent: Function, images: Images, views: Views) -> Scores:
    """PAF's perturbation variance. Higher means more likely unknown.

    It is R(x) = Σ_k ‖h(x) − h(x_k)‖² / (K d), where h is `represent`, which returns d numbers for
    each image of a batch, and x_k are the K `views` from `fixed_views`.
    """
    return jnp.square(jax.vmap(represent)(views) - represent(images)).mean(axis=(0, -1))


def confidence_variance(logits: Function, images: Images, views: Views) -> Scores:
    """Variance of the max-softmax over an image and its views. Higher is more likely unknown."""
    return max_softmax(jax.vmap(logits)(jnp.concatenate([images[None], views]))).var(axis=0)


def mean_margin(logits: Function, views: Views) -> Scores:
    """The margin, averaged over views. Lower means more likely unknown."""
    return margin(jax.vmap(logits)(views)).mean(axis=0)
