"""Where caches live, and how a file is written without ever being seen half done."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def cache_folder(name: str) -> Path:
    """A folder under $JAXOSSL_CACHE (by default ~/.cache/jaxossl). It is safe to delete."""
    folder = Path(os.environ.get("JAXOSSL_CACHE", "~/.cache/jaxossl")).expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once the block has written it."""
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
