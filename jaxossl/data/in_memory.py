"""Image files that are held in memory, as a service receives them."""

import io
from typing import Any

from jaxossl.data.cache import short_hash
from jaxossl.data.stores import EncodedStore, Rows
from jaxossl.errors import InputError


class BytesStore(EncodedStore):
    """The contents of image files."""

    def __init__(self, contents: list[bytes]) -> None:
        self.contents = contents

    def __len__(self) -> int:
        return len(self.contents)

    def file(self, row: int) -> io.BytesIO:
        return io.BytesIO(self.contents[row])

    def content_keys(self, rows: Rows) -> list[str]:
        return [short_hash(self.contents[row]) for row in rows]

    def pixel_hashes(self, rows: Rows) -> list[str]:
        """Those of the bytes, which a damaged image has too."""
        return self.content_keys(rows)


def is_encoded(x: Any) -> bool:
    return isinstance(x, bytes | bytearray | memoryview) or callable(getattr(x, "read", None))


def contents_of(x: Any) -> bytes:
    """A file object is read from its start, as Pillow reads it, and is left open."""
    if isinstance(x, bytes | bytearray | memoryview):
        return bytes(x)
    remedy = "Give a file that is open for reading bytes, as from open(path, 'rb')."
    try:
        if hasattr(x, "seekable") and x.seekable():
            x.seek(0)
        content = x.read()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {x!r:.80}: {error}. {remedy}") from error
    if not isinstance(content, bytes):
        raise InputError(f"{x!r:.80} does not give bytes. {remedy}")
    return content
