"""Which columns of a table name the images and their labels, whichever tool wrote it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxossl.data import label_studio
from jaxossl.data.tables import WORKBOOKS, column_key, read_table, read_text
from jaxossl.errors import InputError

Columns = Mapping[str, Sequence[Any]]
# As `column_key` spells them. Where a table has several, the earlier one names the image best.
PATH_NAMES = (
    *("path", "filepath", "imagepath", "imgpath", "fullpath", "relativepath", "paths"),
    *("filename", "file", "image", "img", "imagefile", "imagefilename", "imagename", "imgname"),
    *("fname", "filenames", "files", "images", "photo", "imageurl", "url", "$undefined$"),
)
LABEL_NAMES = (
    *("label", "labels", "class", "category", "classname", "categoryname", "labelname"),
    *("classlabel", "choice", "target"),
)
JSON_TABLES = (".json", ".jsonl")
TABLES = (".csv", ".tsv", ".txt", *WORKBOOKS, *JSON_TABLES)


def read_columns(path: Path, labeled: bool) -> Columns:
    """The columns of a CSV, a workbook, or JSON with an object for each image."""
    if path.suffix.lower() in JSON_TABLES:
        return _columns_of(_read_records(path), path)
    # Label Studio names the column of answers after the project's own form.
    return read_table(path, [PATH_NAMES, (*LABEL_NAMES, label_studio.MARK)][: 1 + labeled])


def named(columns: Iterable[Any], names: Sequence[str]) -> list[Any]:
    """The columns that have one of `names`, in the order of those."""
    return [column for name in names for column in columns if column_key(str(column)) == name]


def path_columns(columns: Columns, where: str | Path) -> list[Any]:
    if not (found := named(columns, PATH_NAMES)):
        raise InputError(
            f"{where} has no column that names the images, only {_listed(columns)}. "
            "Name that column path."
        )
    return found


def label_cells(columns: Columns, where: str | Path) -> Sequence[Any]:
    """The column `label`, or else the one column with another usual name."""
    found = named(columns, LABEL_NAMES)
    if label_studio.is_export(columns):
        found = label_studio.answer_columns(columns, found, named(columns, PATH_NAMES))
    if not found:
        raise InputError(
            f"{where} has no column of labels, only {_listed(columns)}. Name that column label."
        )
    first, *others = found
    if column_key(str(first)) != "label":
        for other in others:
            if list(map(str, columns[other])) != list(map(str, columns[first])):
                raise InputError(
                    f"The labels of {where} may be its column {first!r} or {other!r}. "
                    "Name the right one label."
                )
    return columns[first]


def _read_records(path: Path) -> list[dict[str, Any]]:
    text = read_text(path)
    try:
        if path.suffix.lower() == ".jsonl":
            records = [json.loads(line) for line in text.split("\n") if line.strip()]
        else:
            records = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Export it again.") from error
    if not (isinstance(records, list) and records and all(type(x) is dict for x in records)):
        raise InputError(
            f"{path} is not a list of objects, with one for each image. Give Label Studio's export "
            'as JSON or CSV, or objects such as {"path": "1.jpg", "label": "cat"}.'
        )
    return records


def _columns_of(records: list[dict[str, Any]], path: Path) -> Columns:
    if all(isinstance(record.get("data"), dict) for record in records):
        records = label_studio.rows_of_tasks(records, PATH_NAMES, path)
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: [record.get(key) for record in records] for key in keys}


def _listed(columns: Columns) -> str:
    return f"{', '.join(map(str, columns)):.200}"
