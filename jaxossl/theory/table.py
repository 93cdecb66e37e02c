"""The per-sample table that `jaxossl analyze` writes."""

from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, UInt8

from jaxossl.errors import InputError
from jaxossl.scores.confidence import margin
from jaxossl.theory.chunks import compile_summary
from jaxossl.theory.constants import feature_beta
from jaxossl.theory.jacobians import Function
from jaxossl.theory.norms import diameter, spectral_norm
from jaxossl.theory.stability import lemma1_from_jacobian, proposition1, theorem1

DRAWS = 8
NOISE_STD = 0.01  # of pixels in [0, 1]
INTERVALS = 2


def sample_table(
    logits: Function,
    features: Function,
    images: UInt8[np.ndarray, "images height width channels"],
    *,
    head_weights: Float[ArrayLike, "features classes"] | None = None,
    seed: int = 0,
    chunk_size: int | None = None,
) -> dict[str, np.ndarray]:
    """One row for each image: its sensitivities, and PAF's three bounds in their right form.

    Theorem 1 uses Gaussian noise and the image's own β(x). Proposition 1 uses the image moved by
    one pixel. Every image gets the same noise, so a row depends on no other image.

    Args:
        logits: From images in [0, 1] to logits.
        features: From images in [0, 1] to what the classifier reads.
        images: May be a memory map.
        head_weights: The linear classifier's, for Proposition 1's β. Without them β is the slope
            between the two views.
        seed: Of the noise.
        chunk_size: Images in one call; by default chosen from their size and the class count.
    """
    if images.ndim != 4:
        raise InputError(
            f"images have shape {images.shape}. Pass (images, height, width, channels)."
        )
    if images.dtype != np.uint8:
        raise InputError(f"images are {images.dtype}. Pass them as uint8, from 0 to 255.")
    deltas = NOISE_STD * np.random.default_rng(seed).normal(size=(DRAWS, *images.shape[1:]))

    def summarize(x: Array, outputs: Array, rows: Array) -> dict[str, Array]:
        head_beta = None
        if head_weights is not None:
            _check_head(head_weights, jax.eval_shape(features, x).shape[-1], outputs.shape[-1])
            head_beta = feature_beta(head_weights)
        beta = diameter(rows)
        moved = jnp.pad(x, ((0, 0), (1, 0), (1, 0), (0, 0)), mode="edge")[:, :-1, :-1]
        bounds = {
            "lemma1": lemma1_from_jacobian(outputs, rows),
            "theorem1": theorem1(
                logits, x, jnp.asarray(deltas, x.dtype), beta, intervals=INTERVALS
            ),
            "proposition1": proposition1(logits, features, x, moved, head_beta),
        }
        columns = {
            "jacobian_norm": spectral_norm(rows),
            "confidence_gradient_norm": bounds["lemma1"].value,
            "margin": margin(outputs),
            "local_beta": beta,
            "perturbation_variance": bounds["theorem1"].value,
        }
        for name, bound in bounds.items():
            columns |= {f"{name}_{part}": column for part, column in bound._asdict().items()}
        return OrderedDict(columns)  # jit would sort the keys of a plain dict

    return compile_summary(logits, images.shape[1:], summarize, chunk_size)(images)


def _check_head(head_weights: ArrayLike, width: int, classes: int) -> None:
    if np.shape(head_weights) != (width, classes):
        raise InputError(
            f"head_weights have shape {np.shape(head_weights)}, but the network has {width} "
            f"features and {classes} classes. Pass them with shape ({width}, {classes})."
        )
