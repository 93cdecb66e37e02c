"""The image files under a folder, without what systems and file servers put among them."""

import os
import re
from collections.abc import Iterator

from jaxossl.errors import InputError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".hif"),
)
# These hold thumbnails, deleted files or old copies. Some cannot even be listed.
_SYSTEM_NAMES = re.compile(
    r"\..*|__macosx.*|__pycache__|thumbs\.db|desktop\.ini"
    r"|\$recycle\.bin|recycler|system volume information|found\.[0-9]{3}|dfsrprivate|_vti_cnf"
    r"|lost\+found|network trash folder|temporary items|thevolumesettingsfolder|resource\.frk"
    r"|[@#~](recycle|snapshots?|recently-snapshot)|@(eadir|tmp|sharebin|transcode|syno.*|__.*)"
    r"|@gmt-[0-9.-]+",
    re.IGNORECASE | re.DOTALL,
)


def image_files(folder: str) -> tuple[list[str], list[str]]:
    """The images at any depth, and the other files, each in order."""
    images, others = [], []
    for entry in _walk(folder, frozenset()):
        is_file = entry.is_file() or entry.is_symlink()  # a broken link is reported as damaged
        if is_file and entry.name.lower().endswith(IMAGE_SUFFIXES):
            images.append(entry.path)
        else:
            others.append(entry.path)
    return images, others


def subfolders(folder: str) -> list[os.DirEntry[str]]:
    return [entry for entry in _visible(folder) if entry.is_dir()]


def _walk(folder: str, above: frozenset[str]) -> Iterator[os.DirEntry[str]]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a folder that is being listed
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _walk(entry.path, above | {real})
        else:
            yield entry


def _visible(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [entry for entry in entries if not _SYSTEM_NAMES.fullmatch(entry.name)]
    except OSError as error:
        raise InputError(
            f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away."
        ) from error
    return sorted(shown, key=lambda entry: entry.name)
