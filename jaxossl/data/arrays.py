"""Arrays larger than memory: mapping those in an .npz, and reading them a block at a time."""

import hashlib
import mmap
import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxossl.data.cache import IN_MEMORY_BYTES, cached_file, file_stamp
from jaxossl.errors import InputError

BLOCK_BYTES = 8 << 20


def is_tensor(values: Any) -> bool:
    """Whether it is PyTorch's, which is not imported just to ask."""
    return hasattr(values, "detach")


def as_numpy(values: Any) -> np.ndarray:
    """Any library's array, on any device. Float types that NumPy lacks become float32."""
    if is_tensor(values):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
    array = np.asanyarray(values)
    if array.dtype == "V2":  # NumPy saves bfloat16, the upper half of a float32, as plain bytes
        return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32) if array.dtype.name.startswith(("bfloat", "float8")) else array


def read_rows(array: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """Copy some rows. A read-only memory map then lets go of its pages, so memory stays flat."""
    block = np.array(array[rows], order="C")
    mapped = isinstance(array, np.memmap) and array.mode == "r"
    if mapped and isinstance(array.base, mmap.mmap) and os.name == "posix":
        array.base.madvise(mmap.MADV_DONTNEED)
    return block


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, BLOCK_BYTES // max(1, array[:1].nbytes))
    for start in range(0, len(array), step):
        yield read_rows(array, slice(start, start + step))


def hash_array(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    for block in blocks(array):
        digest.update(block.data)
    return digest.hexdigest()


def read_npz(path: Path, wanted: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Those of the `wanted` arrays that the file holds. Large ones are memory-mapped."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            return {key: _member(path, archive, members[key]) for key in wanted if key in members}
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Write it again with numpy.savez, from arrays of numbers "
            "or strings (not of Python objects)."
        ) from error


def _member(path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> np.ndarray:
    if info.file_size <= IN_MEMORY_BYTES:
        with archive.open(info) as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    if info.compress_type == zipfile.ZIP_STORED:
        return _map_in_place(path, info)

    def extract(target: Path) -> None:
        with archive.open(info) as member, target.open("wb") as file:
            shutil.copyfileobj(member, file, BLOCK_BYTES)

    key = f"{file_stamp(str(path.resolve()))} {info.filename}"
    return np.load(cached_file(key, info.file_size, extract), mmap_mode="r")


def _map_in_place(path: Path, info: zipfile.ZipInfo) -> np.ndarray:
    with path.open("rb") as file:
        # A member's 30-byte header ends with the lengths of the name and extra field after it.
        file.seek(info.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
        if np.lib.format.read_magic(file) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
        if dtype.hasobject:
            raise ValueError(f"{info.filename} holds Python objects")
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran else "C")
