"""A PNG or JPEG file without the parts that say nothing about its pixels."""

import contextlib
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
# Application segments and comments, but for Adobe's, which names the colour space.
_METADATA_MARKERS = {*range(0xE0, 0xEE), 0xEF, 0xFE}
_START_OF_SCAN = 0xDA


def without_metadata(file: str | IO[bytes]) -> IO[bytes] | None:
    """None if there is nothing to leave out. EXIF stays, as it holds the orientation."""
    if not isinstance(file, str):
        file.seek(0)
    with Path(file).open("rb") if isinstance(file, str) else contextlib.nullcontext(file) as stream:
        if not (start := stream.read(8)).startswith((_PNG, _JPEG)):
            return None
        content = start + stream.read()
    bare = b"".join(_png_parts(content) if start == _PNG else _jpeg_parts(content))
    return io.BytesIO(bare) if len(bare) < len(content) else None


def _png_parts(content: bytes) -> Iterator[bytes]:
    yield _PNG
    at = len(_PNG)
    while at < len(content):
        chunk = content[at : at + 12 + int.from_bytes(content[at : at + 4])]
        is_sound_exif = chunk[4:8] == b"eXIf" and zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
        if chunk[4:8] in _PIXEL_CHUNKS or is_sound_exif:
            yield chunk
        at += len(chunk)


def _jpeg_parts(content: bytes) -> Iterator[bytes]:
    yield _JPEG
    at = len(_JPEG)
    while at + 4 < len(content) and content[at] == 0xFF and content[at + 1] != _START_OF_SCAN:
        segment = content[at : at + 2 + max(2, int.from_bytes(content[at + 2 : at + 4]))]
        if segment[1] not in _METADATA_MARKERS or segment[4:10] == b"Exif\0\0":
            yield segment
        at += len(segment)
    yield content[at:]
