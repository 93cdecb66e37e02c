"""The arrays that layers take, for annotations."""

from jaxtyping import Array, Float

Maps = Float[Array, "batch height width channels"]
Kernel = Float[Array, "k k channels features"]
