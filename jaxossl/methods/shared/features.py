"""What a method must know of the backbone's features before it has any."""

import jax
import jax.numpy as jnp

from jaxossl.training.rounds import Task


def feature_width(task: Task) -> int:
    images = jax.ShapeDtypeStruct((1, *task.image_shape), jnp.float32)
    features, _ = jax.eval_shape(
        lambda images: task.backbone.init_with_output(jax.random.key(0), images, False), images
    )
    return int(features.shape[-1])
