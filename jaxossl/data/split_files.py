"""A split as a file, so that other code can train on the very same images, and we on theirs."""

import collections
import functools
import json
import logging
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from jaxossl.data.datasets import Dataset, known_classes, open_unknown_sources
from jaxossl.data.images import ImageFormat
from jaxossl.data.labels import class_numbers, natural_order
from jaxossl.data.protocol import Protocol
from jaxossl.data.source import Source, concatenate
from jaxossl.data.splits import Split
from jaxossl.data.stores import FileStore, Rows, Store
from jaxossl.errors import InputError
from jaxossl.paths import replacing

log = logging.getLogger("jaxossl")
_SHAPE = 'It must look like {"labeled": [4, 17], "pool": [0, 9], "test": [0, 1]}; test is optional.'


def save_split(split: Split, path: str | Path, format: ImageFormat | None = None) -> None:
    """Write JSON that lists the images or, to an .npz, the images themselves in `format`."""
    path = Path(path)
    with replacing(path) as partial:
        if path.suffix.lower() != ".npz":
            partial.write_text(split_text(split))
            return
        if format is None and split.labeled.embedding_width is None:
            format = split.labeled.native_format()
        arrays: dict[str, Any] = {"class_names": np.array(split.classes)}
        for name, source in _parts(split).items():
            loaded = source.load(format)
            arrays[f"x_{name}"] = loaded.images
            if loaded.labels is not None:
                arrays[f"y_{name}"] = class_numbers(loaded.labels, split.classes)
        with partial.open("wb") as file:
            np.savez(file, **arrays)


def split_text(split: Split) -> str:
    """The JSON that lists a split's images."""
    listing = {name: _entries(source) for name, source in _parts(split).items()}
    return json.dumps({"classes": split.classes, **listing})


def _parts(split: Split) -> dict[str, Source]:
    parts = {"labeled": split.labeled, "pool": split.pool.with_labels(split.pool_truth)}
    return parts if split.test is None else parts | {"test": split.test}


def _entries(source: Source) -> list[dict[str, Any]]:
    def describe(store: Store, rows: Rows) -> list[dict[str, Any]]:
        if isinstance(store, FileStore):
            return [{"file": store.files[row]} for row in rows]
        if store.embedding_width is not None:
            return [{"row": row} for row in rows]
        hashes = store.pixel_hashes(rows)
        return [{"row": row, "sha256": hash} for row, hash in zip(rows, hashes, strict=True)]

    entries = source.gather(describe)
    if source.labels is not None:
        for entry, label in zip(entries, source.labels.tolist(), strict=True):
            entry["label"] = label
    return entries


def read_split(protocol: Protocol, dataset: Dataset) -> Split:
    """The split that `protocol.split_file` lists."""
    path = Path(str(protocol.split_file)).expanduser()
    try:
        listing = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read protocol.split_file {path}: {error}. {_SHAPE}") from error
    for part in ("labeled", "pool"):
        if not isinstance(listing, dict) or part not in listing:
            raise InputError(f"{path} has no list named {part!r}. {_SHAPE}")

    train = _Finder(dataset.train, open_unknown_sources(protocol, dataset), path)
    labeled, pool = train.take(listing, "labeled"), train.take(listing, "pool")
    test = dataset.test
    if listing.get("test") is not None:
        test = _Finder(test, test.select([]), path).take(listing, "test")

    assert labeled.labels is not None
    classes = tuple(natural_order(labeled.labels))
    if protocol.known_classes is not None:
        known = known_classes(protocol, dataset)
        if odd := natural_order(set(classes) ^ set(known)):
            raise InputError(
                f"The labeled images in {path} and protocol.known_classes disagree about class "
                f"{odd[0]!r}. Row numbers hold only for the copy of the data that they came from: "
                "give that copy or sha256 entries, or set known_classes to null."
            )
    if len(classes) < 2 or "" in classes:
        raise InputError(f"{path} must list labeled images of at least two classes.")
    return Split.of(classes, labeled, pool, test)


class _Finder:
    """Finds a split file's entries in the data, and hands out each image once."""

    def __init__(self, own: Source, outside: Source, path: Path) -> None:
        self.own, self.source, self.path = own, concatenate([own, outside]), path
        self.taken: dict[int, str] = {}
        self.starts = np.cumsum([0, *map(len, self.source.stores)])

    def take(self, listing: dict[str, Any], part: str) -> Source:
        if not isinstance(listing[part], list):
            raise InputError(f"In {self.path}, {part!r} is not a list. {_SHAPE}")
        positions = []
        for entry in listing[part]:
            matches = self._matches(entry)
            free = [position for position in matches if position not in self.taken]
            if not matches:
                raise InputError(
                    f"{self.path} lists {json.dumps(entry)} under {part!r}, but the data "
                    f"(rows 0 to {len(self.own) - 1}) has no such image. Give the data it is for."
                )
            if not free:
                raise InputError(
                    f"{self.path} lists {json.dumps(entry)} under {part!r} and also under "
                    f"{self.taken[matches[0]]!r}. List each image once."
                )
            self.taken[free[0]] = part
            positions.append(free[0])
        return self.source.select(positions)

    def _matches(self, entry: Any) -> list[int]:
        match entry:
            case {"sha256": str(hash)}:
                return self._at_row(entry.get("row"), hash[:32]) or self._by_hash[hash[:32]]
            case str(file) | {"file": str(file)}:
                return self._by_file(PurePosixPath(file.replace("\\", "/")).parts)
            case int(row) | {"row": int(row)} if not isinstance(row, bool):
                return [row] if 0 <= row < len(self.own) else []
        raise InputError(f"{self.path} lists {entry!r:.80}, which is no row or file. {_SHAPE}")

    def _at_row(self, row: Any, hash: str) -> list[int]:
        """In the copy that the file came from, the row saves hashing the whole data set."""
        for start, store in zip(self.starts.tolist(), self.source.stores, strict=False):
            usable = type(row) is int and 0 <= row < len(store) and start + row not in self.taken
            if usable and store.pixel_hashes([row]) == [hash]:
                return [start + row]
        return []

    @functools.cached_property
    def _by_hash(self) -> dict[str, list[int]]:
        log.info(f"Matching the images of {self.path} by their pixels.")
        positions = collections.defaultdict(list)
        hashes = self.own.gather(lambda store, rows: store.pixel_hashes(rows))
        for position, hash in enumerate(hashes):
            positions[hash].append(position)
        return positions

    def _by_file(self, parts: tuple[str, ...]) -> list[int]:
        """The file that shares the longest ending with this path, as the data may have moved."""
        for start in range(max(1, len(parts) - 1)):  # a folder must match, if any is given
            if found := self._by_ending.get(parts[start:]):
                if len(found) > 1:
                    raise InputError(
                        f"In {self.path}, {'/'.join(parts)!r} could be any of {len(found)} files. "
                        "Give its path from the class folder on."
                    )
                return found
        return []

    @functools.cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[int]]:
        positions = collections.defaultdict(list)
        for position, file in enumerate(self.source.files or []):
            parts = Path(file).parts
            for start in range(len(parts)):
                positions[parts[start:]].append(position)
        return positions
