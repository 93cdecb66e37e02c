"""How far an image lies from the labeled ones, along the pool's nearest-neighbour graph.

The graph's nodes are pool images. Let a(x) be the weights of x's nearest nodes, and let A have the
row a(x) for each node. With W = (A + Aᵀ)/2 and D its row sums, the diffusion kernel is
K(x, x′) = a(x)ᵀ (I − α D^-½ W D^-½)⁻¹ a(x′). Labeled images are not nodes, so each can be scored
exactly as if its label were hidden.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse
from jaxtyping import Float, Int

from jaxossl.vectors import unit

NEIGHBOURS, SHARPNESS, DIFFUSION = 10, 10.0, 0.8
_BATCH = 1024


def neighbour_weights(
    queries: Float[np.ndarray, "queries width"] | None, nodes: Float[np.ndarray, "nodes width"]
) -> scipy.sparse.csr_array:
    """a(x) for unit-length queries. With None it is A, in which no node is its own neighbour."""
    rows = nodes if queries is None else queries
    count = min(NEIGHBOURS, len(nodes) - 1)
    nearest = np.empty((len(rows), count), int)
    weights = np.empty((len(rows), count), nodes.dtype)
    for start in range(0, len(rows), _BATCH):
        batch = slice(start, start + _BATCH)
        cosines = rows[batch] @ nodes.T
        if queries is None:
            np.fill_diagonal(cosines[:, batch], -np.inf)
        nearest[batch] = np.argpartition(cosines, -count, axis=1)[:, -count:]
        weights[batch] = np.exp(SHARPNESS * np.take_along_axis(cosines, nearest[batch], 1))
    weights /= weights.sum(1, keepdims=True)
    entries = (weights.ravel(), nearest.ravel(), count * np.arange(len(rows) + 1))
    return scipy.sparse.csr_array(entries, (len(rows), len(nodes)))


@dataclass(frozen=True)
class Graph:
    """The kernel K between labeled images and nodes, in factors that any labeling can reuse."""

    labeled: scipy.sparse.csr_array  # a(x)
    nodes: scipy.sparse.csr_array
    diffusion: Float[np.ndarray, "nodes nodes"]
    to_itself: Float[np.ndarray, " labeled"]  # K(x, x)

    @classmethod
    def of(
        cls, labeled: Float[np.ndarray, "labeled width"], nodes: Float[np.ndarray, "n width"]
    ) -> "Graph":
        """From unit-length features. It takes at least 2 nodes, and memory for their square."""
        among = neighbour_weights(None, nodes)
        edges = (among + among.T).toarray() / 2
        scale = edges.sum(1) ** -0.5
        edges *= -DIFFUSION * scale[:, None] * scale
        np.fill_diagonal(edges, 1)
        diffusion = np.ascontiguousarray(scipy.linalg.inv(edges, overwrite_a=True))

        links = neighbour_weights(labeled, nodes)
        nearest, weights = (x.reshape(len(labeled), -1) for x in (links.indices, links.data))
        blocks = diffusion[nearest[:, :, None], nearest[:, None, :]]
        return cls(links, among, diffusion, np.einsum("ni,nij,nj->n", weights, blocks, weights))

    def scores(self, labels: Int[np.ndarray, " labeled"]) -> tuple[np.ndarray, np.ndarray]:
        """−log of the mean K to the closest class, for the labeled images and for the nodes.

        A labeled image never counts towards its own score, and one labeled -1 counts towards none.
        """
        members = (labels[:, None] == np.arange(labels.max() + 1)).astype(self.diffusion.dtype)
        spread = self.diffusion @ (self.labeled.T @ members)
        sizes = members.sum(0)
        others = self.labeled @ spread - members * self.to_itself[:, None]
        means = others / np.maximum(sizes - members, 1), self.nodes @ spread / sizes.clip(1)
        floor = 1e-3 / len(self.diffusion)  # parts of the graph that no label reaches tie here
        labeled, nodes = (-np.log(floor + mean.max(1).clip(0)) for mean in means)
        return labeled, nodes


def graph_scores(
    labeled: Float[np.ndarray, "labeled width"],
    labels: Int[np.ndarray, " labeled"],
    pool: Float[np.ndarray, "pool width"],
) -> tuple[Float[np.ndarray, " labeled"], Float[np.ndarray, " pool"]]:
    """Scores of the labeled images and of a few thousand pool images. Higher is more unknown."""
    centre = pool.mean(0)
    return Graph.of(unit(labeled - centre), unit(pool - centre)).scores(labels)
