"""The nearest labeled images, or anchors, in a teacher's embedding space."""

from typing import Any, NamedTuple

import flax.struct
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxossl.models.network import Model, Outputs
from jaxossl.models.tiles import map_batches
from jaxossl.storage import storable
from jaxossl.vectors import cosines


class Nearest(NamedTuple):
    """Each image's nearest class, and the paper's p and q.

    p is the image's highest cosine to an anchor of that class, and q to one of any other class.
    """

    label: Any
    p: Any
    q: Any


def nearest_classes(
    embeddings: Float[Array, "images width"],
    anchors: Float[Array, "anchors width"],
    labels: Int[Array, " anchors"],
) -> Nearest:
    """Vectors may have any length. Of tied classes, the lowest wins."""
    to_anchors = cosines(embeddings, anchors)
    p = to_anchors.max(axis=1)
    label = jnp.where(to_anchors == p[:, None], labels, labels.max()).min(axis=1)
    q = jnp.where(labels == label[:, None], -jnp.inf, to_anchors).max(axis=1)
    return Nearest(label, p, q)


def search(
    embeddings: Float[np.ndarray, "images width"],
    anchors: Float[np.ndarray, "anchors width"],
    labels: Int[np.ndarray, " anchors"],
) -> Nearest:
    """`nearest_classes` for any number of images, of which one batch is on the device at a time."""
    rows = np.arange(len(embeddings))
    return map_batches(_search_batch, embeddings.__getitem__, rows, anchors, labels)


def _search_batch(embeddings: Array, index: Array, anchors: Array, labels: Array) -> Nearest:
    return nearest_classes(embeddings, anchors, labels)


@storable
@flax.struct.dataclass
class AnchorDistance:
    """−p: how far the teacher puts an image from every anchor."""

    teacher: Model
    anchors: Float[Array | np.ndarray, "anchors width"]

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Float[Array, " batch"]:
        return -cosines(self.teacher(images)["projection"], self.anchors).max(axis=1)
