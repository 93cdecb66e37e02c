"""The frozen mode: embed each image once, then screen and self-train on the features."""

from jaxossl.frozen.embedding import embed_source
from jaxossl.frozen.recipe import FrozenFit, fit_frozen
from jaxossl.frozen.settings import FrozenSettings

__all__ = ["FrozenFit", "FrozenSettings", "embed_source", "fit_frozen"]
