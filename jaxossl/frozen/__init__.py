"""The frozen mode: embed each image once, then screen and self-train on the features."""

from typing import TYPE_CHECKING

from jaxossl import lazy

if TYPE_CHECKING:
    from jaxossl.frozen.embedding import embed_source
    from jaxossl.frozen.recipe import FrozenFit, fit_frozen
    from jaxossl.frozen.settings import FrozenSettings

__all__ = ["FrozenFit", "FrozenSettings", "embed_source", "fit_frozen"]
__getattr__ = lazy.exports(
    __name__,
    FrozenFit="recipe",
    FrozenSettings="settings",
    embed_source="embedding",
    fit_frozen="recipe",
)
