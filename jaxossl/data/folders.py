"""The images under a folder, labeled by their subfolders or by Hugging Face's metadata files."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np

from jaxossl.data.label_tables import LABEL_NAMES, label_cells, named, read_columns
from jaxossl.data.labels import clean_name, folder_label, label_names, minus_one_is_a_class
from jaxossl.data.locating import spellings
from jaxossl.data.source import Source
from jaxossl.data.split_folders import named_as_splits, shared_subfolders
from jaxossl.data.stores import FileStore
from jaxossl.data.tables import read_text
from jaxossl.data.walking import image_files, subfolders
from jaxossl.errors import InputError, some

log = logging.getLogger("jaxossl")
_METADATA = ("metadata.csv", "metadata.jsonl")
_UNREAD_METADATA = "metadata.parquet"


def open_folder(folder: Path, labeled: bool, classes: Collection[str] = ()) -> Source:
    """Images at any depth. If `labeled`, an image's class is the subfolder that it is under.

    `classes` are names that are known to be classes.
    """
    paths, others = image_files(str(folder))
    tables = [Path(path) for path in others if path.rpartition(os.sep)[2] in _METADATA]
    if passed := [path for path in others if path.rpartition(os.sep)[2] not in _METADATA]:
        count = f"{len(passed):,} file{'s' * (len(passed) > 1)}"
        log.info(f"Passed over {count} in {folder} with no image extension: {some(passed, 3)}.")
    if not labeled:
        return Source.of(FileStore(paths))

    prefix = len(str(folder).rstrip(os.sep)) + 1
    above = [path[prefix:].split(os.sep)[:-1] for path in paths]  # noqa: PTH206 (Path is slow)
    listed = _listed_labels(tables, paths, classes)
    _refuse_splits(folder, above, classes, by_layout=not listed)
    tops = {name: folder_label(name, classes) for name in {parts[0] for parts in above if parts}}
    if "-1" in tops and not minus_one_is_a_class(set(tops.values()), classes):
        tops["-1"] = ""
    labels = [
        listed.get(path, tops[parts[0]] if parts else "")
        for path, parts in zip(paths, above, strict=True)
    ]
    if len(set(labels) - {""}) < 2 and (folder / _UNREAD_METADATA).exists():
        raise InputError(f"{folder / _UNREAD_METADATA} is not read. Save it as metadata.csv.")
    if not any(labels):
        raise InputError(
            f"{folder} has no images in class subfolders. Put each image in a folder named after "
            f"its class, such as {folder / 'cat' / '1.jpg'}, or give a CSV with path and label."
        )
    if not listed:
        if loose := above.count([]):
            log.warning(
                f"{loose:,} images in {folder} are in no class subfolder, so have no label."
            )
        for entry in subfolders(str(folder)):
            if entry.name not in tops:
                log.warning(f"{entry.path} holds no images, so it is not a class.")
    return Source.of(FileStore(paths), np.array(labels, str))


def _refuse_splits(
    folder: Path, above: list[list[str]], classes: Collection[str], by_layout: bool
) -> None:
    """`above` holds the folders on each image's path."""
    contents: dict[str, set[str]] = defaultdict(set)
    for parts in filter(None, above):
        contents[parts[0]].update(parts[1:2] if by_layout else ())
    if classes and {clean_name(name) for name in contents} >= set(classes):
        return
    if splits := named_as_splits(contents):
        first = next((name for name in splits if "train" in name.casefold()), splits[0])
        raise InputError(
            f"The subfolders of {folder} are splits ({some(splits)}), not classes. "
            f"Give one of them, such as {folder / first}."
        )
    if shared := shared_subfolders(contents):
        raise InputError(
            f"The subfolders of {folder} ({some(contents)}) each hold the same folders "
            f"({some(shared)}), so either may be the classes. If the outer ones are splits, give "
            f"one of them, such as {folder / min(contents)}. If they are the classes, rename the "
            "inner folders so that they differ, or give a CSV with path and label."
        )


def _listed_labels(
    tables: list[Path], paths: list[str], classes: Collection[str]
) -> dict[str, str]:
    """The label of each image under a metadata file that has labels. One not listed has none."""
    tables = [table for table in tables if "file_name" in read_text(table)]
    if not tables:
        return {}
    by_place = {os.path.normpath(path): path for path in paths}
    unlisted: dict[str, str] = {}
    cells = {}
    for table in tables:
        columns = read_columns(table, labeled=False)
        if "file_name" not in columns or not named(columns, LABEL_NAMES):
            continue
        unlisted |= {path: "" for path in paths if Path(path).is_relative_to(table.parent)}
        for name, label in zip(columns["file_name"], label_cells(columns, table), strict=True):
            places = (os.path.normpath(table.parent / form) for form in spellings(str(name)))
            if (path := next(filter(None, map(by_place.get, places)), None)) is None:
                raise InputError(
                    f"{table} lists {name!r}, but {table.parent} has no such image. "
                    "Correct or remove that row."
                )
            cells[path] = label
    # Together, as a class may be alone in one of the files.
    names = label_names(list(cells.values()), len(cells), str(tables[0]), classes=classes)
    return unlisted | dict(zip(cells, names.tolist(), strict=True))
