"""From anything that a user calls images to a Source."""

import logging
import os
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxossl.data import label_studio, label_tables
from jaxossl.data.arrays import as_numpy, read_npz
from jaxossl.data.folders import open_folder
from jaxossl.data.images import pixels_of
from jaxossl.data.in_memory import BytesStore, contents_of, is_encoded
from jaxossl.data.label_tables import Columns
from jaxossl.data.labels import label_names, label_text, one_spelling
from jaxossl.data.locating import Locator
from jaxossl.data.source import Source, concatenate
from jaxossl.data.stores import FileStore, array_store
from jaxossl.data.tfds import open_tfds
from jaxossl.data.walking import IMAGE_SUFFIXES
from jaxossl.errors import InputError, some

log = logging.getLogger("jaxossl")
_CHOICES = "a folder, an image, a table, an .npz, tfds:NAME:SPLIT, an array or (images, labels)"


@dataclass(frozen=True)
class _Request:
    """The arguments of `open_source` that hold for every part."""

    labeled: bool
    pool: Source | None
    classes: Collection[str]
    keep_missing: bool


def open_source(
    x: Any,
    labeled: bool,
    *,
    pool: Source | None = None,
    classes: Collection[str] = (),
    keep_missing: bool = False,
) -> Source:
    """List the images in `x` without decoding them.

    Args:
        x: A folder, an image, a table, an .npz, "tfds:NAME:SPLIT", an array, the bytes of an image
            or a file object, a pandas Series or DataFrame, an (images, labels) tuple, a Source, or
            a list or generator of these, or of embeddings.
        labeled: Whether labels are needed. If not, they are never read.
        pool: What the paths in a table refer to where they are row numbers.
        classes: Names that are known to be classes. Labels take their spelling of a number.
        keep_missing: Whether a missing image file in a list keeps its row, as a damaged one does.
    """
    request = _Request(labeled, pool, frozenset(classes), keep_missing)
    parts = _open_each(x, request) if isinstance(x, list) else [_open_one(x, request)]
    if labeled and any(part.labels is None for part in parts):
        raise InputError(
            "Labels are needed here, but bare images have none. Give a folder of class subfolders, "
            "a table, an .npz with labels, or in Python one tuple of both, as in "
            "jaxossl.fit((images, labels), unlabeled) and model.evaluate((images, labels))."
        )
    source = concatenate(parts)
    if not labeled:
        return source.with_labels(None)
    labels = np.array([], str) if source.labels is None else source.labels
    return _last_labels(source.with_labels(one_spelling(labels, request.classes)))


def is_table(x: Any) -> bool:
    if isinstance(x, str | os.PathLike):
        return Path(x).suffix.lower() in label_tables.TABLES and not Path(x).is_dir()
    return _is_frame(x) and bool(label_tables.named(x.columns, label_tables.PATH_NAMES))


def _is_frame(x: Any) -> bool:
    """A DataFrame, told without importing pandas."""
    return hasattr(x, "columns") and hasattr(x, "to_numpy")


def _is_one_image(x: Any) -> bool:
    return isinstance(x, str | os.PathLike | Image.Image) or (not _is_frame(x) and is_encoded(x))


def _open_each(items: list[Any], request: _Request) -> list[Source]:
    if items and all(map(_is_vector, items)):
        vectors = [as_numpy(item) for item in items]
        if len(widths := sorted({len(vector) for vector in vectors})) > 1:
            raise InputError(
                f"The list holds embeddings of the widths {some(map(str, widths))}. "
                "Give embeddings from one model."
            )
        return [Source.of(array_store(np.stack(vectors)))]
    return [
        Source.of(FileStore([str(Path(item).expanduser())]))
        if request.keep_missing and _is_missing_image(item)
        else _open_one(item, request)
        for item in items
    ]


def _is_vector(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return bool(x) and all(isinstance(value, int | float | np.number) for value in x)
    is_flat = len(getattr(x, "shape", ())) == 1 and hasattr(x, "__array__")
    return is_flat and not _holds_objects(x)


def _is_missing_image(x: Any) -> bool:
    """A missing folder or table is not one, as it stands for any number of rows."""
    is_image = isinstance(x, str | os.PathLike) and Path(x).suffix.lower() in IMAGE_SUFFIXES
    return is_image and not Path(x).expanduser().exists()


def _open_one(x: Any, request: _Request) -> Source:
    match x:
        case Source():
            return x
        case tuple((images, labels)) if not _is_one_image(labels):
            source = open_source(images, labeled=False, keep_missing=request.keep_missing)
            if not request.labeled or labels is None:
                return source
            names = label_names(labels, len(source), "(images, labels)", classes=request.classes)
            return source.with_labels(names)
        case list() | tuple() | Iterator() if not is_encoded(x):  # a file object iterates too
            return open_source(list(x), **vars(request))
        case str() if x.startswith("tfds:"):
            return open_tfds(x, request.labeled)
        case str() | os.PathLike() if x != "":
            return _open_path(Path(x).expanduser(), request)
        case _ if _is_frame(x):
            return _open_frame(x, request)
        case {"bytes": content, "path": path}:  # an image as Hugging Face's tables hold it
            return _open_one(content or path, request)
        case _ if not hasattr(x, "__array__") and is_encoded(x):
            return Source.of(BytesStore([contents_of(x)]))
        case _ if _holds_objects(x):
            return _one_each(np.asarray(x).ravel().tolist(), request)
        case Image.Image():
            return Source.of(array_store(pixels_of(x)[None]))
        case _ if hasattr(x, "__array__"):
            return Source.of(array_store(x))
    raise InputError(f"Cannot read images from {x!r:.80}. Give {_CHOICES}.")


def _holds_objects(x: Any) -> bool:
    """A Series or an array of one column, whose items are paths or whole images."""
    is_column = hasattr(x, "shape") and len(x.shape) in (1, 2) and tuple(x.shape[1:]) in ((), (1,))
    return is_column and (getattr(x.dtype, "kind", "") in ("O", "U", "T") or x.shape == (0,))


def _open_frame(frame: Any, request: _Request) -> Source:
    """A table of paths or images, or else of embeddings. A label is never taken for a feature."""
    where, names = "The DataFrame", list(frame.columns)
    if len(set(names)) < len(names):
        raise InputError(f"{where} has two columns of one name. Rename or remove one.")
    label_columns = label_tables.named(names, label_tables.LABEL_NAMES)
    path_columns = label_tables.named(names, label_tables.PATH_NAMES)
    columns = {name: list(frame[name]) for name in (names if path_columns else label_columns)}
    if path_columns:
        cells = columns[path_columns[0]]
        if all(isinstance(cell, str | os.PathLike | int | float) for cell in cells):
            return _open_table(columns, where, Locator(Path()), request)
        source = _one_each(cells, request)
    else:
        rest = [name for name in names if name not in label_columns]
        values = frame[rest].to_numpy()
        # Among floats, a column of whole numbers may be an id, which would swamp the embedding.
        if values.dtype.kind in "biuf" and len({kind.kind for kind in frame[rest].dtypes}) == 1:
            source = Source.of(array_store(values.astype(np.float32)))
        elif len(rest) == 1:
            source = _one_each(values.ravel().tolist(), request)
        else:
            raise InputError(
                f"{where} has the columns {some(map(str, names))}. Name the one with the images "
                "path, or for embeddings, keep only the columns of floats and label."
            )
    if not (request.labeled and label_columns):
        return source
    labels = label_tables.label_cells(columns, where)
    return source.with_labels(label_names(labels, len(source), where, classes=request.classes))


def _one_each(cells: list[Any], request: _Request) -> Source:
    """Each cell is a path, an image or an embedding."""
    if cells and all(isinstance(cell, np.ndarray | list) for cell in cells):
        shapes = {np.shape(cell) for cell in cells}
        if len(shapes) == 1 and np.asarray(cells[0]).dtype.kind in "buif":
            return Source.of(array_store(np.stack(cells)))
    return open_source(cells, labeled=False, keep_missing=request.keep_missing)


def _open_path(path: Path, request: _Request) -> Source:
    if path.is_dir():
        return open_folder(path, request.labeled, request.classes)
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give {_CHOICES}.")
    if is_table(path):
        known = (request.pool and request.pool.files) or ()
        columns = label_tables.read_columns(path, request.labeled)
        return _open_table(columns, str(path), Locator(path.parent, known, path.stem), request)
    match path.suffix.lower():
        case ".npz":
            return _open_npz(path, request.labeled, request.classes)
        case ".npy" | ".zip" | ".tar" | ".gz" | ".parquet":
            raise InputError(f"{path} is not a kind of file that can be read. Give {_CHOICES}.")
    return Source.of(FileStore([str(path)]))


def _open_npz(path: Path, labeled: bool, classes: Collection[str]) -> Source:
    arrays = read_npz(path, ("images", "embeddings", *(("labels", "class_names") * labeled)))
    values = arrays.get("images", arrays.get("embeddings"))
    if values is None or (labeled and "labels" not in arrays):
        raise InputError(
            f"{path} has no array named {'images or embeddings' if values is None else 'labels'}. "
            "Write it with numpy.savez(file, images=..., labels=...). One with x_train and "
            "y_train goes with a config, as --data."
        )
    store = array_store(values, str(path), embeddings="images" not in arrays)
    if not labeled:
        return Source.of(store)
    labels = label_names(
        arrays["labels"], len(store), str(path), arrays.get("class_names"), classes=classes
    )
    return Source.of(store, labels)


def _open_table(columns: Columns, where: str, locator: Locator, request: _Request) -> Source:
    pool = request.pool
    # Rows of an array have no file, so `suggest` and pool.csv name them as the pool does.
    rows = {}
    if pool is not None and not all(pool.files or [""]):
        rows = {name: row for row, name in enumerate(pool.paths)}
    # A table may hold both a bare name and a path. The first column that finds every file counts.
    missing: list[str] = []
    for column in label_tables.path_columns(columns, where):
        cells = _path_cells(columns[column])
        found = locator.find(cell for cell in cells if cell.strip() not in rows)
        if all(found.values()):
            break
        missing = missing or [cell for cell, file in found.items() if not file]
    else:
        raise InputError(
            f"{where} lists {some(map(repr, missing), 1)}, but there is no such file. Paths are "
            f"relative to {locator.folder.resolve()}. Correct or remove those rows."
        )
    source = Source.of(FileStore([found[cell] for cell in cells if cell in found]))
    in_pool = np.array([cell not in found for cell in cells], bool)
    if pool is not None and in_pool.any():
        picked = pool.select([rows[cell.strip()] for cell in cells if cell not in found])
        table_order = np.argsort(np.argsort(in_pool, kind="stable"))
        source = concatenate([source, picked]).select(table_order)

    labels = None
    if request.labeled:
        given = label_tables.label_cells(columns, where)
        labels = label_names(list(given), len(cells), where, classes=request.classes)
    if not label_studio.is_export(columns):
        return source.with_labels(labels)
    labels = None if labels is None else label_studio.agreed(cells, labels, where)
    return source.with_labels(labels).select(np.sort(np.unique(cells, return_index=True)[1]))


def _path_cells(cells: Sequence[Any]) -> list[str]:
    """A row number may have become a float."""
    return [os.fspath(x) if isinstance(x, str | os.PathLike) else label_text(x) for x in cells]


def _last_labels(source: Source) -> Source:
    """Each image once, with the last label that it was given. An empty label changes nothing."""
    labels = [] if source.labels is None else source.labels.tolist()
    chosen: dict[Hashable, int] = {}
    changed = []
    for row, (identity, label) in enumerate(zip(source.identities(), labels, strict=True)):
        earlier = labels[chosen.setdefault(identity, row)]
        if label:
            chosen[identity] = row
            if earlier not in ("", label):
                changed.append(f"{source.paths[row]} from {earlier!r} to {label!r}")
    if changed:
        log.warning(f"Later labels replace {len(changed):,} earlier ones, such as {changed[0]}.")
    return source.select(list(chosen.values())).with_labels(
        np.array([labels[row] for row in chosen.values()], str)
    )
