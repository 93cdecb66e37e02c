"""How far an image lies from the labeled ones, along the pool's nearest-neighbour graph.

With a(x) the weights of x's nearest anchors, A the anchors' rows of them, W = (A + Aᵀ)/2 and D
its row sums, the diffusion kernel is K(x, x′) = a(x)ᵀ (I − α D^-½ W D^-½)⁻¹ a(x′). Labeled images
are no nodes of the graph, so each can be scored exactly as if its label were hidden.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse
from jaxtyping import Float, Int

from jaxossl.vectors import unit

NEIGHBOURS, SHARPNESS, DIFFUSION = 10, 10.0, 0.8
_TILE = 1024


def neighbour_weights(
    queries: Float[np.ndarray, "queries width"] | None, anchors: Float[np.ndarray, "anchors width"]
) -> scipy.sparse.csr_array:
    """a(x) for unit-length queries; with None, for the anchors, none being its own neighbour."""
    rows = anchors if queries is None else queries
    count = min(NEIGHBOURS, len(anchors) - 1)
    nearest = np.empty((len(rows), count), int)
    weights = np.empty((len(rows), count), anchors.dtype)
    for start in range(0, len(rows), _TILE):
        tile = slice(start, start + _TILE)
        cosines = rows[tile] @ anchors.T
        if queries is None:
            np.fill_diagonal(cosines[:, tile], -np.inf)
        nearest[tile] = np.argpartition(cosines, -count, axis=1)[:, -count:]
        weights[tile] = np.exp(SHARPNESS * np.take_along_axis(cosines, nearest[tile], 1))
    weights /= weights.sum(1, keepdims=True)
    entries = (weights.ravel(), nearest.ravel(), count * np.arange(len(rows) + 1))
    return scipy.sparse.csr_array(entries, (len(rows), len(anchors)))


@dataclass(frozen=True)
class Graph:
    """The kernel K between labeled images and anchors, in factors that any labeling can reuse."""

    labeled: scipy.sparse.csr_array  # a(x)
    anchors: scipy.sparse.csr_array
    diffusion: Float[np.ndarray, "anchors anchors"]
    to_itself: Float[np.ndarray, " labeled"]  # K(x, x)

    @classmethod
    def of(
        cls, labeled: Float[np.ndarray, "labeled width"], anchors: Float[np.ndarray, "n width"]
    ) -> "Graph":
        """From unit-length features. It takes at least 2 anchors, and memory for their square."""
        among = neighbour_weights(None, anchors)
        edges = (among + among.T).toarray() / 2
        scale = edges.sum(1) ** -0.5
        edges *= -DIFFUSION * scale[:, None] * scale
        np.fill_diagonal(edges, 1)
        diffusion = np.ascontiguousarray(scipy.linalg.inv(edges, overwrite_a=True))

        links = neighbour_weights(labeled, anchors)
        nearest, weights = (x.reshape(len(labeled), -1) for x in (links.indices, links.data))
        blocks = diffusion[nearest[:, :, None], nearest[:, None, :]]
        return cls(links, among, diffusion, np.einsum("ni,nij,nj->n", weights, blocks, weights))

    def scores(self, labels: Int[np.ndarray, " labeled"]) -> tuple[np.ndarray, np.ndarray]:
        """−log of the mean K to the closest class, for the labeled images and for the anchors.

        A labeled image never counts towards its own score, and one labeled -1 towards nobody's.
        """
        members = (labels[:, None] == np.arange(labels.max() + 1)).astype(self.diffusion.dtype)
        spread = self.diffusion @ (self.labeled.T @ members)
        sizes = members.sum(0)
        others = self.labeled @ spread - members * self.to_itself[:, None]
        means = others / np.maximum(sizes - members, 1), self.anchors @ spread / sizes.clip(1)
        floor = 1e-3 / len(self.diffusion)  # parts of the graph that no label reaches tie here
        labeled, anchors = (-np.log(floor + mean.max(1).clip(0)) for mean in means)
        return labeled, anchors


def graph_scores(
    labeled: Float[np.ndarray, "labeled width"],
    labels: Int[np.ndarray, " labeled"],
    pool: Float[np.ndarray, "pool width"],
) -> tuple[Float[np.ndarray, " labeled"], Float[np.ndarray, " pool"]]:
    """Scores of the labeled images and of a few thousand pool images. Higher is more unknown."""
    centre = pool.mean(0)
    return Graph.of(unit(labeled - centre), unit(pool - centre)).scores(labels)
