"""Where pixels are kept: files, an array, or a noise generator. A Source picks rows of these."""

import abc
import contextlib
import functools
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from jaxossl.data import decoding, images, levels
from jaxossl.data.arrays import as_numpy, blocks, hash_array, is_tensor, read_rows
from jaxossl.data.cache import file_hashes, file_stamp, short_hash
from jaxossl.data.decoding import Decoded
from jaxossl.data.images import ImageFormat
from jaxossl.data.levels import Values
from jaxossl.errors import InputError

Rows = Sequence[int]


class Store(abc.ABC):
    """Numbered images.

    Attributes:
        name: What the user called it; empty for an array in memory.
        encoded: Whether reading means decoding, which is worth doing only once.
    """

    name = ""
    encoded = False
    embedding_width: int | None = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def image(self, row: int) -> Image.Image:
        """The image at its own size, in 8-bit grey or RGB."""

    @abc.abstractmethod
    def content_keys(self, rows: Rows) -> list[str]:
        """A hash of each image as it is stored."""

    def pixel_hashes(self, rows: Rows) -> list[str]:
        """The same in every copy of a data set, whatever its order and its file format."""
        return [short_hash(self.image(row).tobytes()) for row in rows]

    def feature_keys(self, rows: Rows) -> list[str]:
        """Equal for images that every format turns into the same pixels."""
        return self.content_keys(rows)

    def stamps(self, rows: Rows) -> list[str]:
        """Text that changes when an image does, as cheaply as it can be had."""
        return self.content_keys(rows)

    def identities(self, rows: Rows) -> list[Hashable]:
        """Equal for two mentions of the same file or row."""
        return [(self.name or id(self), row) for row in rows]

    def header(self, row: int) -> Image.Image:
        """An image with the right size and mode, whose pixels may be missing."""
        return self.image(row)

    def deep_pixels(self, row: int) -> np.ndarray | None:
        """The image (H, W, C) as it is stored, or None if it has 8 bits or cannot be read."""
        return None

    def _decoded(self, row: int, format: ImageFormat) -> Decoded:
        return self.image(row)

    def read(self, rows: Rows, format: ImageFormat | None) -> list[np.ndarray | str]:
        """Each image in the format, or else the reason why it cannot be read."""
        assert format is not None
        results: list[np.ndarray | str] = []
        for row in rows:
            try:
                image = images.flatten(self._decoded(row, format), format)
                results.append(images.conform(image, format))
            except MemoryError:
                raise
            except Exception as error:  # Pillow raises many types on damaged files
                results.append(getattr(error, "strerror", None) or str(error) or repr(error))
        return results


class EncodedStore(Store):
    """Images in the formats of files, wherever their bytes are."""

    @abc.abstractmethod
    def file(self, row: int) -> decoding.File: ...

    def image(self, row: int) -> Image.Image:
        return images.decode(self.file(row))

    def header(self, row: int) -> Image.Image:
        with decoding.open_header(self.file(row)) as image:
            return image

    def deep_pixels(self, row: int) -> np.ndarray | None:
        with contextlib.suppress(Exception):  # `read` reports a damaged file
            if decoding.is_deep(self.header(row)):
                return np.atleast_3d(np.asarray(decoding.read(self.file(row))))
        return None

    def _decoded(self, row: int, format: ImageFormat) -> Decoded:
        return decoding.read(self.file(row), deep_colour=format.adaptive)


class FileStore(EncodedStore):
    """Image files. `paths` are as the user gave them, and `files` are absolute."""

    encoded = True

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths
        self.files = [os.path.abspath(path) for path in paths]  # noqa: PTH100 (keeps links)

    def __len__(self) -> int:
        return len(self.files)

    def file(self, row: int) -> decoding.File:
        return self.files[row]

    def content_keys(self, rows: Rows) -> list[str]:
        return file_hashes([self.files[row] for row in rows])

    def stamps(self, rows: Rows) -> list[str]:
        return [file_stamp(self.files[row]) for row in rows]

    def identities(self, rows: Rows) -> list[Hashable]:
        real_folder = functools.cache(os.path.realpath)
        parts = (os.path.split(self.files[row]) for row in rows)
        return [(real_folder(folder), name) for folder, name in parts]


class ArrayStore(Store):
    """An array of images, with 1, 3 or 4 channels last. All of them are on one scale."""

    def __init__(self, array: np.ndarray, name: str) -> None:
        self.array, self.name = array, name
        if array.dtype.kind == "f" and not all(
            np.isfinite(block).reshape(len(block), -1).any(axis=1).all() for block in blocks(array)
        ):
            raise InputError(f"In {name or 'the array'}, an image holds only NaN. Remove it.")

    def __len__(self) -> int:
        return len(self.array)

    @functools.cached_property
    def _values(self) -> Values:
        if self.array.dtype == bool or not len(self):
            return Values(0, 1, floats=True, whole=True, widened=True)
        colours = np.s_[..., :3] if self.array.ndim == 4 else ...
        return Values.of(block[colours] for block in blocks(self.array))

    @functools.cached_property
    def _fixed_levels(self) -> levels.Levels | None:
        """Those of a format that is not adaptive, if it can read this array."""
        if self.array.dtype == np.uint8:
            return levels.EIGHT_BITS
        with contextlib.suppress(ValueError):
            return images.fixed_levels(self.array, self._values)
        return None

    def _stored(self, rows: Rows) -> np.ndarray:
        pixels = read_rows(self.array, np.asarray(rows))
        pixels = pixels.astype(np.float32) if pixels.dtype == bool else pixels
        return pixels if pixels.ndim == 4 else pixels[..., None]

    def _flattened(self, pixels: np.ndarray, format: ImageFormat | None) -> Image.Image:
        values = None if pixels.dtype == np.uint8 else self._values
        with self._named_errors():
            return images.flatten(images.from_array(pixels), format, values)

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InputError(f"In {self.name or 'the array'}, {error}.") from None

    def image(self, row: int) -> Image.Image:
        format = None if self._fixed_levels else images.AS_SEEN
        return self._flattened(self._stored([row])[0], format)

    def deep_pixels(self, row: int) -> np.ndarray | None:
        return None if self.array.dtype == np.uint8 else self._stored([row])[0]

    def _may_be_one_image(self) -> bool:
        """Three planes may be red, green and blue, and a fourth their alpha if mostly opaque."""
        if self.array.ndim != 3 or len(self) not in (3, 4):
            return False
        return len(self) == 3 or bool((self.array[3] == self.array.max()).mean() >= 0.5)

    def is_in(self, format: ImageFormat) -> bool:
        """Whether the images need no conversion."""
        takes_8_bits = format.levels in (None, *levels.FULL_SCALES)
        has_shape = (*self.array.shape[1:], 1)[:3] == format.shape
        return takes_8_bits and has_shape and self.array.dtype == np.uint8

    def read(self, rows: Rows, format: ImageFormat | None) -> list[np.ndarray | str]:
        assert format is not None
        if format.channels == 3 and self._may_be_one_image():
            raise InputError(
                f"{self.name or 'The array'} has shape {self.array.shape}, which may be one colour "
                f"image with its channels first, or {len(self)} grey ones. For one image, give "
                "x.transpose(1, 2, 0). For grey ones, give x[..., None]."
            )
        pixels = self._stored(rows)
        if self.is_in(format):
            return list(pixels)
        share_levels = pixels.dtype != np.uint8 and (format.levels or not format.adaptive)
        if share_levels and pixels.shape[1:] == format.shape:
            with self._named_errors():
                return list(images.in_8_bits(pixels, format, self._values))
        return [images.conform(self._flattened(one, format), format) for one in pixels]

    def content_keys(self, rows: Rows) -> list[str]:
        return _row_hashes(
            self.array, rows, f"white {self._fixed_levels and self._fixed_levels[1]}"
        )

    def feature_keys(self, rows: Rows) -> list[str]:
        scale = "" if self.array.dtype == np.uint8 else f" {self._values.scale()}"
        return [key + scale for key in self.content_keys(rows)]

    def pixel_hashes(self, rows: Rows) -> list[str]:
        # `image` flattens the transparency, and stretches values of no fixed scale.
        if self.array.shape[3:] == (4,) or not (fixed := self._fixed_levels):
            return super().pixel_hashes(rows)
        groups = (levels.to_uint8(self._stored(ids), fixed) for ids in _groups(rows))
        return [short_hash(one.tobytes()) for group in groups for one in group]

    def stamps(self, rows: Rows) -> list[str]:
        whole = hash_array(self.array)
        return [f"{whole} {row}" for row in rows]


class EmbeddingStore(Store):
    """A feature vector for each image, in place of its pixels."""

    def __init__(self, array: np.ndarray, name: str) -> None:
        self.array, self.name, self.embedding_width = array, name, array.shape[1]
        if not all((np.abs(block) <= np.finfo(np.float32).max).all() for block in blocks(array)):
            raise InputError(
                f"The embeddings in {name or 'the array'} hold NaN or infinity. Remove those rows."
            )

    def __len__(self) -> int:
        return len(self.array)

    def image(self, row: int) -> Image.Image:
        raise InputError(f"{self.name or 'The array'} holds embeddings. Give images here.")

    def read(self, rows: Rows, format: ImageFormat | None) -> list[np.ndarray | str]:
        return list(read_rows(self.array, np.asarray(rows)))

    def content_keys(self, rows: Rows) -> list[str]:
        return _row_hashes(self.array, rows, "embedding")


class NoiseStore(Store):
    """A fixed data set of noise: "uniform", or "gaussian" with mean 0.5 and std 1, clipped."""

    KINDS = ("gaussian", "uniform")

    def __init__(self, name: str, format: ImageFormat) -> None:
        self.name, self.shape = name, format.shape

    def __len__(self) -> int:
        return 1_000_000

    def image(self, row: int) -> Image.Image:
        rng = np.random.default_rng([self.KINDS.index(self.name), row])
        if self.name == "gaussian":
            return images.from_pixels(levels.to_uint8(rng.normal(0.5, 1, self.shape), levels.UNIT))
        return images.from_pixels(rng.integers(256, size=self.shape, dtype=np.uint8))

    def content_keys(self, rows: Rows) -> list[str]:
        return [short_hash(f"{self.name} {self.shape} {row}".encode()) for row in rows]


def array_store(values: Any, name: str = "", embeddings: bool = False) -> Store:
    """Tell from its shape what an array holds, unless it is known to hold `embeddings`."""
    array = as_numpy(values)
    what = f"{name or 'The array'} has shape {array.shape} and type {array.dtype}"
    if array.dtype.kind not in "buif" or 0 in array.shape[1:]:
        raise InputError(f"{what}. Give uint8 or float pixels, or float embeddings.")
    if _holds_vectors(array, embeddings):
        return EmbeddingStore(array if array.ndim == 2 else array.reshape(len(array), -1), name)
    if embeddings:
        raise InputError(f"{what}. Give embeddings as (N, D), with one vector for each image.")
    is_channels_first = array.ndim in (3, 4) and array.shape[-3] in (1, 3) and array.shape[-1] > 4
    if is_tensor(values) and is_channels_first:  # PyTorch's convention
        array = np.moveaxis(array.reshape(-1, *array.shape[-3:]), 1, -1)
    elif array.ndim == 2 and array.dtype.name in ("uint8", "uint16") and len(set(array.shape)) == 1:
        array = array[None]  # one grey image
    elif array.ndim == 3 and array.shape[-1] in (1, 3, 4) and array.shape[1] > 4:
        array = array[None]  # one image, not a stack of grey ones a few pixels wide
    if array.ndim == 3 or (array.ndim == 4 and array.shape[-1] in (1, 3, 4)):
        return ArrayStore(array, name)
    if array.ndim == 4 and array.shape[1] in (1, 3, 4):
        raise InputError(f"{what}. Put the channels last: images.transpose(0, 2, 3, 1).")
    raise InputError(
        f"{what}. Give images as (N, H, W) or (N, H, W, C) with 1, 3 or 4 channels, "
        "or embeddings as floats of shape (N, D)."
    )


def _holds_vectors(array: np.ndarray, embeddings: bool) -> bool:
    """Whether the array is (N, D) but for axes of length 1, and no single picture."""
    if array.ndim < 2 or sum(side > 1 for side in array.shape[1:]) > 1:
        return False
    if embeddings or array.dtype.kind != "f":
        return embeddings
    if array.ndim == 3 and array.shape[2] == 1:  # the shape of a grey image, too
        height, width = array.shape[:2]
        return not (height == width or (0.5 <= height / width <= 2 and array.min() >= 0))
    return array.ndim == 2 or max(array.shape[1:]) > 4


def _row_hashes(array: np.ndarray, rows: Rows, meaning: str) -> list[str]:
    prefix = f"{meaning} {array.dtype} {array.shape[1:]}".encode()
    groups = (read_rows(array, np.asarray(ids)) for ids in _groups(rows))
    return [short_hash(prefix + row.tobytes()) for group in groups for row in group]


def _groups(rows: Rows) -> Iterator[Rows]:
    return (rows[start : start + 64] for start in range(0, len(rows), 64))
