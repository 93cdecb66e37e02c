"""The one table reader and writer. Text stays text in a spreadsheet, and comes back unchanged."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from jaxossl.errors import InputError, some
from jaxossl.paths import replacing

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
Required = Sequence[str | tuple[str, ...]]  # a tuple holds names of which any one will do
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 50
# Leading apostrophes count too, so that the escape can be undone without doubt.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def read_table(path: str | Path, required: Required = ()) -> dict[str, list[str]]:
    """Each column's cells as text, under its header in lower case. Empty rows are dropped.

    `path` is a CSV or a workbook. The header is the first row that names all the `required`
    columns; if none are required, it is the first row.
    """
    if Path(path).suffix.lower() in WORKBOOKS:
        return _read_workbook(Path(path), required)
    return parse_table(read_text(path), required, path)


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as CSV UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def column_key(name: str) -> str:
    """One form for `File Name`, `file_name` and R's `file.name`."""
    return re.sub(r"[\s_.-]", "", name).lower()


def parse_table(text: str, required: Required, path: str | Path) -> dict[str, list[str]]:
    """`read_table`, for the text of the CSV `path`."""
    try:
        delimiter, header_row, names = _find_delimiter(text, required, path)
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
        rows = []
        for row in itertools.islice(reader, header_row + 1, None):
            if "".join(row[len(names) :]).strip():
                raise InputError(
                    f"Line {reader.line_num} of {path} has more cells than the header. "
                    f"Put double quotes round any cell that holds {delimiter!r}."
                )
            rows.append(row)
    except csv.Error as error:
        raise InputError(f"Cannot read {path}: {error}. Look for an unclosed quote.") from error
    return _columns(names, rows, required, path)


def _find_delimiter(text: str, required: Required, path: str | Path) -> tuple[str, int, list[str]]:
    """The delimiter that splits the header into most names, the header's row, and those names."""
    found = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        if header := _find_header(reader, required):
            found.append((delimiter, *header))
    if not found:
        raise _no_header(path, required, text.lstrip())
    return max(found, key=lambda header: len(header[2]))


def _read_workbook(path: Path, required: Required) -> dict[str, list[str]]:
    from python_calamine import CalamineError, CalamineWorkbook

    merges = path.suffix.lower() != ".ods"  # which the reader does not give for that format
    try:
        with CalamineWorkbook.from_path(str(path)) as book:
            sheets = {
                name: _rows_of(book.get_sheet_by_name(name, load_merged_cells=merges), merges)
                for name in book.sheet_names
            }
    except (CalamineError, OSError) as error:
        raise InputError(f"Cannot read {path}: {error}. Save it again, as .xlsx or CSV.") from error
    headers = {name: at for name, rows in sheets.items() if (at := _find_header(rows, required))}
    if not headers:
        first = next((row for rows in sheets.values() for row in rows if any(row)), [])
        raise _no_header(path, required, ",".join(first))
    if len(headers) > 1:
        raise InputError(
            f"{path} has such a table on each of the sheets {some(map(repr, headers))}. "
            "Save the right sheet as a file of its own."
        )
    [(sheet, (header_row, names))] = headers.items()
    return _columns(names, sheets[sheet][header_row + 1 :], required, path)


def _rows_of(sheet: Any, merges: bool) -> list[list[str]]:
    """A cell that is merged downwards, as one label for several images, counts in each row."""
    rows = [list(map(_as_typed, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, column), (bottom, _) in sheet.merged_cell_ranges if merges else ():
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return rows


def _as_typed(cell: Any) -> str:
    """A workbook holds every number as a float."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _find_header(rows: Iterable[list[str]], required: Required) -> tuple[int, list[str]] | None:
    """The header's row, and its names. A lone cell, such as "Images", may be a title above it."""
    lone = None
    for number, row in enumerate(itertools.islice(rows, _ROWS_ABOVE_HEADER)):
        names = [_unescape(cell).strip().lower() for cell in row]
        keys = set(map(column_key, names)) - {""}
        if keys and all(keys.intersection(choices) for choices in _choices(required)):
            if len(keys) > 1 or not required:
                return number, names
            lone = number, names
    return lone


def _choices(required: Required) -> list[tuple[str, ...]]:
    return [(column_key(names),) if isinstance(names, str) else names for names in required]


def _no_header(path: str | Path, required: Required, start: str) -> InputError:
    line = ",".join(names if isinstance(names, str) else names[0] for names in required)
    return InputError(
        f"{path} has no header row with the columns needed; it starts with {start[:40]!r}. "
        f"Make its first line: {line or 'the names of the columns'}"
    )


def _columns(
    names: list[str], rows: list[list[str]], required: Required, path: str | Path
) -> dict[str, list[str]]:
    keys = set(map(column_key, names))
    wanted = {next(key for key in choices if key in keys) for choices in _choices(required)}
    if twice := [name for name in names if column_key(name) in wanted and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r}. Rename or remove one.")
    rows = [row + [""] * (len(names) - len(row)) for row in rows if "".join(row).strip()]
    return {name: [_unescape(row[at]) for row in rows] for at, name in enumerate(names) if name}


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
