"""Listing the images under a folder."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxossl.data.labels import clean_name
from jaxossl.data.source import Source
from jaxossl.data.stores import FileStore
from jaxossl.errors import InputError, some

log = logging.getLogger("jaxossl")
# HEIC needs a Pillow plug-in. It is listed so that such photos are reported, not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
)
_SPLIT_NAMES = {"train", "test", "val", "valid", "validation"}


def open_folder(folder: Path, labeled: bool) -> Source:
    """Images at any depth. If `labeled`, an image's class is the subfolder that it is under."""
    others: list[str] = []
    paths = list(_walk(str(folder), frozenset(), others))
    if others:
        count = f"{len(others):,} file{'s' * (len(others) > 1)}"
        log.info(f"Passed over {count} in {folder} with no image extension: {some(others, 3)}.")
    if not labeled:
        return Source.of(FileStore(paths))
    prefix = len(str(folder).rstrip(os.sep)) + 1
    parts = (path[prefix:].partition(os.sep) for path in paths)
    labels = [clean_name(first) if below else "" for first, _, below in parts]
    classes = set(labels) - {""}
    if not classes:
        raise InputError(
            f"{folder} has no images in class subfolders. Put each image in a folder named after "
            f"its class, such as {folder / 'cat' / '1.jpg'}, or give a CSV with path and label."
        )
    if {"train"} < classes <= _SPLIT_NAMES:
        raise InputError(
            f"The subfolders of {folder} are splits ({', '.join(sorted(classes))}), not classes. "
            f"Give one of them, such as {folder / 'train'}."
        )
    if loose := labels.count(""):
        log.warning(f"{loose:,} images in {folder} are in no class subfolder, so have no label.")
    for entry in _visible(str(folder)):
        if entry.is_dir() and clean_name(entry.name) not in classes:
            log.warning(f"{entry.path} holds no images, so it is not a class.")
    return Source.of(FileStore(paths), np.array(labels, str))


def _walk(folder: str, above: frozenset[str], others: list[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a folder that is being listed
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _walk(entry.path, above | {real}, others)
        elif entry.name.lower().endswith(IMAGE_SUFFIXES) and (
            entry.is_file() or entry.is_symlink()
        ):
            yield entry.path
        else:
            others.append(entry.path)


def _visible(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise InputError(
            f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away."
        ) from error
    return sorted(shown, key=lambda entry: entry.name)
