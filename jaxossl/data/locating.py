"""The files that the cells of a table name."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from jaxossl.data.walking import image_files, subfolders
from jaxossl.errors import InputError

_UPLOAD = re.compile(r"(?:/data/|filepath=)upload/[0-9]+/([0-9a-f]{8}-)?([^/]+)$")
_ADDRESS = re.compile(r"(https?|s3|gs|azure-blob|file)://|/data/local-files/")


def find_file(folder: Path, cell: str) -> str:
    """The file that a cell names, or "". Our own tables hold paths as they were typed."""
    candidates = (str(base / name) for base in (folder, Path()) for name in spellings(cell))
    return next(filter(os.path.isfile, candidates), "")


def spellings(cell: str) -> tuple[str, ...]:
    tidy = cell.strip().replace("\\", "/")
    return cell, tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy)


class Locator:
    """Finds files from a table in `folder`. Nothing is ever downloaded.

    Attributes:
        known: The run's other files, among which a labeling tool's addresses are looked up too.
    """

    def __init__(self, folder: Path, known: Sequence[str] = (), table_name: str = "") -> None:
        self.folder, self.known, self.table_name = folder, known, table_name

    def find(self, cells: Iterable[str]) -> dict[str, str]:
        """The file of each cell, or ""."""
        found = {cell: find_file(self.folder, cell) or self._by_address(cell) for cell in cells}
        return found if not found or any(found.values()) else self._in_one_subfolder(list(found))

    def _in_one_subfolder(self, cells: list[str]) -> dict[str, str]:
        """As for train.csv beside train/, or labels.csv beside images/."""
        folders = (Path(entry.path) for entry in subfolders(str(self.folder)))
        holders = [folder for folder in folders if find_file(folder, cells[0])]
        holders = [folder for folder in holders if folder.name == self.table_name] or holders
        if len(holders) > 1:
            raise _ambiguous(cells[0], [str(folder / cells[0]) for folder in holders])
        return {cell: find_file(holders[0], cell) if holders else "" for cell in cells}

    def _by_address(self, cell: str) -> str:
        """A labeling tool names an image by where its server found it."""
        if upload := _UPLOAD.search(unquote(cell)):
            stamp, name = upload[1] or "", upload[2]
            candidates = self._named(stamp + name) or self._named(name)
        elif _ADDRESS.match(cell):
            candidates = self._ending_like(_path_of(cell))
        else:
            return ""
        if len(distinct := {os.path.realpath(file): file for file in candidates}) > 1:
            raise _ambiguous(cell, list(distinct.values()))
        return next(iter(candidates), "")

    def _ending_like(self, path: str) -> list[str]:
        """The server's root may lie below the table's folder, or above it."""
        parts = [part for part in path.split("/") if part]
        if not parts:
            return []
        if file := find_file(self.folder, "/".join(parts)) or find_file(Path("/"), "/".join(parts)):
            return [file]
        below = [f for f in self._named(parts[-1]) if list(Path(f).parts[-len(parts) :]) == parts]
        tails = (find_file(self.folder, "/".join(parts[at:])) for at in range(1, len(parts)))
        return below or [file for file in tails if file][:1]

    def _named(self, name: str) -> list[str]:
        return self._by_name.get(_as_uploaded(name), [])

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for file in filter(None, (*self.known, *image_files(str(self.folder.absolute()))[0])):
            found[_as_uploaded(file.rpartition(os.sep)[2])].append(file)
        return found


def _path_of(address: str) -> str:
    path, _, query = address.partition("?")
    if "/data/local-files" in path:
        return parse_qs(query.replace("+", "%2B")).get("d", [""])[0]
    try:
        return unquote(urlsplit(path).path)
    except ValueError:
        return ""


def _as_uploaded(name: str) -> str:
    """As Label Studio's web framework rewrites the name of an upload."""
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFC", name).strip().replace(" ", "_"))


def _ambiguous(cell: str, files: list[str]) -> InputError:
    return InputError(
        f"The table's {cell!r} may be {files[0]} or {files[1]}. Give its path from the table's "
        "folder, or move the table into the folder that holds only the right images."
    )
