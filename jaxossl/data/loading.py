"""Decoding a Source in parallel: into memory, into the memory-mapped cache, or as a stream."""

import hashlib
import json
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL

from jaxossl.data.arrays import BLOCK_BYTES, hash_array
from jaxossl.data.cache import IN_MEMORY_BYTES, cached_file
from jaxossl.data.depth import check_scale
from jaxossl.data.images import ImageFormat
from jaxossl.data.listing import Listing
from jaxossl.data.stores import ArrayStore
from jaxossl.errors import InputError, some
from jaxossl.threads import map_ahead, worker_count

log = logging.getLogger("jaxossl")
UNCACHED_FILES = 500  # so few decode again in moments
_CACHE_VERSION = 1  # raise it when decoding gives other pixels
Damage = dict[int, str]  # position in the source: reason


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Decoded images, with one path, label and file for each.

    Attributes:
        images: uint8 (N, size, size, C), perhaps a read-only memory map, or float32 (N, D).
        skipped: The path of each image that could not be read, and the reason.
        kept: Each image's position in its Source, to line up anything else known about it.
    """

    images: np.ndarray
    paths: list[str]
    labels: np.ndarray | None
    skipped: list[tuple[str, str]]
    files: list[str] | None
    kept: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.images)

    def first_skipped(self) -> str:
        """For a message: the first image that could not be read, why, and how many more."""
        return some((f"{path} ({reason})" for path, reason in self.skipped), 1)

    def digest(self) -> str:
        """A hash of the pixels and the labels. Paths are left out, so the data may move."""
        labels = None if self.labels is None else self.labels.tolist()
        return hashlib.sha256(json.dumps([hash_array(self.images), labels]).encode()).hexdigest()


def load(source: Listing, format: ImageFormat | None) -> ImageSet:
    shape, dtype = _row_layout(source, format)
    check_scale(source, format)
    size = len(source) * math.prod(shape)
    encoded = np.array([store.encoded for store in source.stores], bool)[source.store_ids].sum()
    if (whole := _array_in_format(source, format)) is not None:
        return image_set(source, range(len(source)), whole, {})
    if format is not None and (size > IN_MEMORY_BYTES or encoded > UNCACHED_FILES):
        images, damage = _load_through_cache(source, format, size)
    else:
        images, damage, filled = np.empty((len(source), *shape), dtype), {}, 0
        for block, block_damage in _decode(source, format, _block_rows(source, shape)):
            images[filled : filled + len(block)] = block
            filled += len(block)
            damage |= block_damage
        images = images[:filled]
    return image_set(source, range(len(source)), images, damage)


def batches(source: Listing, format: ImageFormat | None, size: int) -> Iterator[ImageSet]:
    for number, (images, damage) in enumerate(_decode(source, format, size)):
        positions = range(len(source))[number * size : (number + 1) * size]
        yield image_set(source, positions, images, damage)


def _array_in_format(source: Listing, format: ImageFormat | None) -> np.ndarray | None:
    """A read-only view of the caller's own array, if that is already what they ask for."""
    match source.stores:
        case (ArrayStore(array=array) as store,) if format and not isinstance(array, np.memmap):
            fits = array.ndim == 4 and store.is_in(format)
            if fits and np.array_equal(source.rows, np.arange(len(array))):
                return np.broadcast_to(array, array.shape)
    return None


def image_set(source: Listing, positions: range, images: np.ndarray, damage: Damage) -> ImageSet:
    """`images` are those at the `positions` of `source` that have no damage."""
    kept = [position for position in positions if position not in damage]
    paths, files = source.paths, source.files
    return ImageSet(
        images,
        [paths[position] for position in kept],
        None if source.labels is None else source.labels[kept],
        [(paths[position], reason) for position, reason in sorted(damage.items())],
        None if files is None else [files[position] for position in kept],
        np.array(kept, int),
    )


def _row_layout(source: Listing, format: ImageFormat | None) -> tuple[tuple[int, ...], type]:
    if len(source) and (format is None) != (source.embedding_width is not None):
        found, needed = ("images", "embeddings") if format is None else ("embeddings", "images")
        raise InputError(f"The data holds {found}, but this model takes {needed}. Give {needed}.")
    if format is None:
        return (source.embedding_width or 0,), np.float32
    return format.shape, np.uint8


def _block_rows(source: Listing, shape: tuple[int, ...]) -> int:
    """Enough to keep every thread busy, and few enough to keep memory flat."""
    share = len(source) // (4 * worker_count())
    return max(1, min(256, share, BLOCK_BYTES // max(1, math.prod(shape))))


def _decode(
    source: Listing, format: ImageFormat | None, size: int
) -> Iterator[tuple[np.ndarray, Damage]]:
    """Blocks in order, while threads work on a bounded number of the next ones."""
    shape, dtype = _row_layout(source, format)

    def read(start: int) -> tuple[np.ndarray, Damage]:
        block = source.select(slice(start, start + size))
        results = block.gather(lambda store, rows: store.read(rows, format))
        good = [result for result in results if not isinstance(result, str)]
        damage = {at: why for at, why in enumerate(results, start) if isinstance(why, str)}
        return np.array(good, dtype).reshape(len(good), *shape), damage

    return map_ahead(read, range(0, len(source), size), worker_count())


def _load_through_cache(
    source: Listing, format: ImageFormat, size: int
) -> tuple[np.ndarray, Damage]:
    """The cache is one file, so it is whole or absent: pixels, JSON of the damage, its length."""

    written = False

    def write(path: Path) -> None:
        nonlocal written
        written = True
        damage: Damage = {}
        done, reported = 0, time.monotonic()
        # Plain writes: pages written through a map would count as this process's memory.
        with path.open("wb") as file:
            for block, block_damage in _decode(source, format, _block_rows(source, format.shape)):
                file.write(block.tobytes())
                damage |= block_damage
                done += len(block) + len(block_damage)
                if time.monotonic() - reported > 10:
                    log.info(f"Decoded {done:,} of {len(source):,} images.")
                    reported = time.monotonic()
            ending = json.dumps(list(damage.items())).encode()
            file.write(ending + len(ending).to_bytes(8))

    stamps = source.gather(lambda store, rows: store.stamps(rows))
    key = "\n".join([f"{_CACHE_VERSION} {PIL.__version__} {format}", *stamps])
    path = cached_file(key, size, write)
    content = np.memmap(path, mode="r")
    damage = dict(json.loads(content[-8 - int.from_bytes(content[-8:].tobytes()) : -8].tobytes()))
    retried = batches(source.select(list(damage)), format, 16)
    if not written and any(map(len, retried)):  # the fault was a passing one, as on a network disk
        path.unlink(missing_ok=True)
        return _load_through_cache(source, format, size)
    return np.memmap(path, mode="r", shape=(len(source) - len(damage), *format.shape)), damage
