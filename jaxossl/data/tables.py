"""The one CSV reader and writer. Text stays text in a spreadsheet, and comes back unchanged."""

import csv
import io
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from jaxossl.errors import InputError
from jaxossl.paths import replacing

_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 50
# Leading apostrophes count too, so that the escape can be undone without doubt.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def read_table(path: str | Path, required: Sequence[str] = ()) -> dict[str, list[str]]:
    """Each column's cells as text, under its header in lower case. Empty rows are dropped.

    The header is the first row that names all the `required` columns; if none are required,
    it is the first row.
    """
    try:
        text = Path(path).read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as CSV UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return parse_table(text, required, path)


def parse_table(text: str, required: Sequence[str], path: str | Path) -> dict[str, list[str]]:
    """`read_table`, for the text of the file `path`."""
    try:
        delimiter, header_row, names = _find_header(text, required, path)
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
        rows = []
        for row in itertools.islice(reader, header_row + 1, None):
            if "".join(row[len(names) :]).strip():
                raise InputError(
                    f"Line {reader.line_num} of {path} has more cells than the header. "
                    f"Put double quotes round any cell that holds {delimiter!r}."
                )
            if "".join(row).strip():
                rows.append(row + [""] * (len(names) - len(row)))
    except csv.Error as error:
        raise InputError(f"Cannot read {path}: {error}. Look for an unclosed quote.") from error
    return {name: [_unescape(row[at]) for row in rows] for at, name in enumerate(names) if name}


def _find_header(
    text: str, required: Sequence[str], path: str | Path
) -> tuple[str, int, list[str]]:
    """The delimiter that splits the header into most names, the header's row, and those names."""
    found = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        for number, row in enumerate(itertools.islice(reader, _ROWS_ABOVE_HEADER)):
            names = [_unescape(cell).strip().lower() for cell in row]
            if any(names) and set(required) <= set(names):
                found.append((delimiter, number, names))
                break
    if not found:
        raise InputError(
            f"{path} has no header row with the columns needed; it starts with "
            f"{text.lstrip()[:40]!r}. "
            f"Make its first line: {','.join(required) or 'the names of the columns'}"
        )
    delimiter, number, names = max(found, key=lambda header: len(header[2]))
    if twice := [name for name in required if names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r}. Rename or remove one.")
    return delimiter, number, names


def write_table(
    target: str | Path | TextIO, columns: Mapping[str, Sequence[Any] | np.ndarray]
) -> None:
    """Write equally long columns to a text stream, or to a file that appears only when whole."""
    if isinstance(target, str | os.PathLike):
        with (
            replacing(Path(target)) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
        ):
            write_table(stream, columns)
        return
    for row in itertools.chain([tuple(columns)], zip(*columns.values(), strict=True)):
        target.write(",".join(map(_cell, row)) + "\n")


def _cell(value: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    text = str(value)  # for floats, the fewest digits that give the same float back
    if isinstance(value, int | float | np.number):
        return text
    text = f"'{text}" if _looks_like_formula(text) else text
    # The csv module would leave semicolons and tabs bare, and spreadsheets split at those too.
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,;\t"\r\n]', text) else text


def _looks_like_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NEGATIVE_NUMBER.fullmatch(text)


def _unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and _looks_like_formula(text[1:]) else text
