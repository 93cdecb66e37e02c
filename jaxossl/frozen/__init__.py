"""The frozen mode: embed each image once, then screen and self-train on the features."""

from typing import TYPE_CHECKING

from jaxossl import lazy

if TYPE_CHECKING:
    from jaxossl.frozen.embedding import embed_source
    from jaxossl.frozen.estimator import SieveClassifier
    from jaxossl.frozen.recipe import FrozenFit, fit_frozen
    from jaxossl.frozen.settings import FrozenSettings

__all__ = ["FrozenFit", "FrozenSettings", "SieveClassifier", "embed_source", "fit_frozen"]
__getattr__ = lazy.exports(
    __name__,
    FrozenFit="recipe",
    FrozenSettings="settings",
    SieveClassifier="estimator",
    embed_source="embedding",
    fit_frozen="recipe",
)
