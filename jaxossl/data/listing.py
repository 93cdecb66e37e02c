"""Where images are stored, and their labels. Nothing here decodes pixels."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from jaxossl.data.decoding import is_colour
from jaxossl.data.images import ImageFormat
from jaxossl.data.stores import FileStore, Rows, Store
from jaxossl.errors import InputError

T = TypeVar("T")
_HEADERS_SAMPLED = 64


@dataclass(frozen=True, eq=False, repr=False)
class Listing:
    """Image i is row `rows[i]` of `stores[store_ids[i]]`.

    Attributes:
        labels: Class names, with "" for an unlabeled image. None if there are none.
    """

    stores: tuple[Store, ...]
    store_ids: np.ndarray
    rows: np.ndarray
    labels: np.ndarray | None = None

    @classmethod
    def of(cls, store: Store, labels: np.ndarray | None = None) -> Self:
        return cls((store,), np.zeros(len(store), int), np.arange(len(store)), labels)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} rows)"

    @functools.cached_property
    def paths(self) -> list[str]:
        """A file's path as given, or a row number. Rows of a second data set are NAME:ROW."""
        arrays = [store for store in self.stores if not isinstance(store, FileStore)]
        starts = dict(zip(arrays, np.cumsum([0, *map(len, arrays)]).tolist(), strict=False))

        def name(store: Store, rows: Rows) -> list[str]:
            if isinstance(store, FileStore):
                return [store.paths[row] for row in rows]
            if store.name and store is not arrays[0]:
                return [f"{store.name}:{row}" for row in rows]
            return [str(starts[store] + row) for row in rows]

        return self.gather(name)

    @functools.cached_property
    def files(self) -> list[str] | None:
        """Absolute paths; None for arrays. Among files, a row of an array has ""."""

        def name(store: Store, rows: Rows) -> list[str]:
            return [store.files[row] if isinstance(store, FileStore) else "" for row in rows]

        has_files = any(isinstance(store, FileStore) for store in self.stores)
        return self.gather(name) if has_files else None

    @property
    def embedding_width(self) -> int | None:
        """None for images."""
        return self.stores[0].embedding_width if self.stores else None

    def select(self, rows: ArrayLike | slice) -> Self:
        """The images at these positions, or where this mask is true."""
        if not isinstance(rows, slice):
            rows = np.asarray(rows) if np.size(rows) else slice(0)
        labels = None if self.labels is None else self.labels[rows]
        return type(self)(self.stores, self.store_ids[rows], self.rows[rows], labels)

    def with_labels(self, labels: np.ndarray | None) -> Self:
        return dataclasses.replace(self, labels=labels)

    def native_format(self) -> ImageFormat:
        """The median shorter side of an even sample, in colour if any of the sample is."""
        if self.embedding_width is not None:
            raise InputError("These are embeddings, which have no image size. Give images here.")
        spread = np.linspace(0, len(self) - 1, min(len(self), _HEADERS_SAMPLED)).astype(int)
        headers, problem = [], "There are no images"
        for position in spread:
            try:
                headers.append(self.stores[self.store_ids[position]].header(self.rows[position]))
            except (OSError, ValueError) as error:
                problem = f"Cannot read {self.paths[position]}: {error}"
        if not headers:
            raise InputError(f"{problem}. Give at least one readable image.")
        sides = sorted(min(header.size) for header in headers)
        return ImageFormat(
            min(sides[len(sides) // 2], 4096), 3 if any(map(is_colour, headers)) else 1
        )

    def content_keys(self) -> list[str]:
        """32 hex digits for each image, which follow its bytes and not its name."""
        return self.gather(lambda store, rows: store.content_keys(rows))

    def identities(self) -> list[Hashable]:
        """Equal for two mentions of the same file or row."""
        return self.gather(lambda store, rows: store.identities(rows))

    def gather(self, ask: Callable[[Store, Rows], Sequence[T]]) -> list[T]:
        """Ask each store once about its rows, and put the answers in this source's order."""
        order = np.argsort(self.store_ids, kind="stable")
        ids, starts = np.unique(self.store_ids[order], return_index=True)
        answers: list[T] = []
        for store_id, positions in zip(ids, np.split(order, starts[1:]), strict=False):
            answers += ask(self.stores[store_id], self.rows[positions].tolist())
        return [answers[position] for position in np.argsort(order).tolist()]
