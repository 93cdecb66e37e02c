"""A listing of images that can be loaded. Nothing is decoded until then."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxossl.data import loading
from jaxossl.data.depth import with_levels
from jaxossl.data.images import ImageFormat
from jaxossl.data.listing import Listing
from jaxossl.data.loading import ImageSet
from jaxossl.data.stores import Store
from jaxossl.errors import InputError


class Source(Listing):
    """Images and their labels, wherever they are stored."""

    def native_format(self) -> ImageFormat:
        """The typical size and channels, with levels fitted to these images."""
        return with_levels(super().native_format(), self)

    def load(self, format: ImageFormat | None) -> ImageSet:
        """Every readable image, memory-mapped if there are many. Embeddings take format None."""
        return loading.load(self, format)

    def batches(self, format: ImageFormat | None, size: int) -> Iterator[ImageSet]:
        """Each `size` images in turn, less the damaged ones, decoded ahead and not cached."""
        return loading.batches(self, format, size)


def concatenate(sources: Sequence[Source]) -> Source:
    """One after the other. If only some have labels, the others' images are unlabeled."""
    sources = [source for source in sources if len(source)] or sources[:1]
    if len(sources) <= 1:
        return sources[0] if sources else Source((), np.zeros(0, int), np.zeros(0, int))
    check_same_kind(sources)
    numbers: dict[Store, int] = {}
    store_ids = []
    for source in sources:
        renumbered = [numbers.setdefault(store, len(numbers)) for store in source.stores]
        store_ids.append(np.array(renumbered)[source.store_ids])
    labels = None
    if any(source.labels is not None for source in sources):
        labels = np.concatenate(
            [np.full(len(s), "") if s.labels is None else s.labels for s in sources]
        )
    rows = np.concatenate([source.rows for source in sources])
    return Source(tuple(numbers), np.concatenate(store_ids), rows, labels)


def kind_of(embedding_width: int | None) -> str:
    return "images" if embedding_width is None else f"embeddings of width {embedding_width}"


def check_same_kind(sources: Sequence[Source]) -> None:
    widths = {source.embedding_width for source in sources if len(source)}
    if len(widths) > 1:
        kinds = sorted(map(kind_of, widths))
        raise InputError(
            f"The data mixes {' and '.join(kinds)}. Give images everywhere, "
            "or embeddings from one model everywhere."
        )
