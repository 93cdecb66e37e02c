"""Files that a command writes where the user says. They never cost the user a file.

A table has no room for a mark that says who wrote it, so the cache remembers a hash of each output.
Any edit changes the hash, and the file then counts as the user's. So it does if the cache is lost.
"""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from jaxossl.data.cache import database
from jaxossl.errors import InputError
from jaxossl.paths import cache_folder, replacing


def check_replaceable(path: Path, overwrite: bool, command: str | None = None) -> None:
    """Refuse a `path` that holds anything but the unedited output of `command`, if one is given."""
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is a folder or a device. Give the name of a file.")
    if overwrite or not path.stat().st_size or (command and _was_written(path, command)):
        return
    cause = f", and is not known as an unedited output of `{command}`" if command else ""
    raise InputError(
        f"{path} exists{cause}. It may hold your answers or other work, so it is kept. "
        "Move it, write elsewhere, or give --overwrite to replace it."
    )


@contextlib.contextmanager
def writing(path: Path, overwrite: bool, command: str | None = None) -> Iterator[Path]:
    """`replacing`, checked at the last moment, as the user may have saved `path` meanwhile."""
    with replacing(path) as partial:
        yield partial
        check_replaceable(path, overwrite, command)
        if command:
            remember(partial, command)


def remember(path: Path, command: str) -> None:
    # Without a cache the output is still good. It is only not replaced unasked.
    with contextlib.suppress(InputError), _outputs() as outputs, outputs:
        outputs.execute("REPLACE INTO outputs VALUES (?)", [_key(path, command)])


def _was_written(path: Path, command: str) -> bool:
    with contextlib.suppress(InputError, OSError), _outputs() as outputs:
        found = outputs.execute("SELECT 1 FROM outputs WHERE key = ?", [_key(path, command)])
        return found.fetchone() is not None
    return False


def _outputs() -> contextlib.AbstractContextManager[sqlite3.Connection]:
    return database(cache_folder("outputs") / "hashes.sqlite", "outputs (key TEXT PRIMARY KEY)")


def _key(path: Path, command: str) -> str:
    with path.open("rb") as file:
        return f"{command} {hashlib.file_digest(file, 'sha256').hexdigest()}"
