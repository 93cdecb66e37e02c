"""Class names: from whatever the user stored them as, and in the order a person expects."""

import functools
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Set
from decimal import Decimal
from typing import Any

import numpy as np

from jaxossl.errors import InputError

log = logging.getLogger("jaxossl")
UNKNOWN = "unknown"  # the label of an image that belongs to no known class
# What pandas, R, databases, labeling tools and spreadsheets in several languages put for no label.
_MISSING = re.compile(
    r"|-?nan|NaN|NAN|NaT|NA_[a-z]+_|\\N|(?i:<NA>|\(blank\)|_*(un-?labell?ed|no[ _-]?label)_*"
    r"|#(N/?A|N/A N/A|NV|N/D|N/B|N/V|I/T|Н/Д|(REF|VALUE|DIV/0|NULL|NUM|SPILL|CALC)!|NAME\?))"
)
# These are missing in a table, but a person may also choose one as the name of a class.
_MOSTLY_MISSING = ("NA", "N/A", "n/a", "NULL", "null")
_FLOAT = re.compile(r"[+-]?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30}|,0{1,2})?([eE][+-][0-9]{1,2})?")
_NUMBER = re.compile(r"[+-]?[0-9]{1,30}([.,][0-9]{1,30})?")


@functools.lru_cache(maxsize=1 << 16)
def clean_name(name: str) -> str:
    """One form for names that look alike: macOS stores accents apart, and spaces vary."""
    return " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", name)).split())


def natural_order(names: Iterable[str]) -> list[str]:
    """The distinct names, sorted with 2 before 10."""

    def key(name: str) -> tuple[list[Any], str]:
        parts = re.split(r"([0-9]+)", name.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted({str(name) for name in names}, key=key)


def has_class(labels: np.ndarray) -> np.ndarray:
    """Which labels are neither empty nor `UNKNOWN`."""
    return ~np.isin(np.strings.lower(labels), ("", UNKNOWN))


def class_numbers(labels: np.ndarray, classes: Iterable[str]) -> np.ndarray:
    """Each label's place among `classes`, or -1."""
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers.get(label, -1) for label in labels.tolist()], int)


def label_names(
    values: Any, count: int, where: str, class_names: Any = None, *, classes: Collection[str] = ()
) -> np.ndarray:
    """One class name for each of `count` images, and "" where the label is missing.

    Args:
        class_names: What the labels stand for if they are numbers, and else more `classes`.
        classes: Names that are known to be classes, even if they look like a missing label.
    """
    texts = _texts(values, count, where)
    are_ids = class_names is not None and np.asarray(values).dtype.kind in "iuf"
    if class_names is not None and not are_ids:
        classes = {*classes, *names_of_classes(class_names)}
    found = {text: text if text in classes else number_form(text) for text in set(texts)}
    distinct = set(found.values())
    meaning = dict.fromkeys(missing_marks(distinct, classes), "")
    if are_ids:
        meaning |= {str(id): name for id, name in enumerate(names_of_classes(class_names))}
        if stray := distinct - set(meaning):
            raise InputError(
                f"{where} has the label {min(stray)} but {np.size(class_names)} class_names. "
                "Number the classes from 0, and name every one."
            )
    if "None" in distinct and "" not in distinct and "None" not in classes:
        raise InputError(
            f"In {where}, the label 'None' may be a class, or Python's word for no label. For a "
            "class, write 'none' or another name. For no label, leave it empty."
        )
    for mark in _MOSTLY_MISSING:
        if mark in meaning:
            log.warning(
                f"In {where}, {mark!r} is read as no label, for {texts.count(mark):,} images. "
                "If it is a class, give it another name."
            )
    return np.array([meaning.get(found[text], found[text]) for text in texts], str)


def missing_marks(names: Set[str], classes: Collection[str] = ()) -> set[str]:
    """Those of the distinct `names` that mean no label."""
    marks = {name for name in names if _MISSING.fullmatch(name) or name in _MOSTLY_MISSING}
    if "-1" in names and not minus_one_is_a_class(names - marks, classes):
        marks.add("-1")
    return marks - set(classes)


def minus_one_is_a_class(names: Set[str], classes: Collection[str]) -> bool:
    """It is one where the only other class is 1, and on a scale that goes on to -2."""
    every = {*names, *classes} - {""}
    return "-1" in classes or every == {"-1", "1"} or "-2" in every


def folder_label(name: str, classes: Collection[str] = ()) -> str:
    """A person chose a folder's name, so only the marks that no class is called count as none."""
    name = clean_name(name)
    return "" if _MISSING.fullmatch(name) and name not in classes else name


def names_of_classes(values: Any) -> list[str]:
    return [label_text(value) for value in np.ravel(values)]


def number_form(name: str) -> str:
    """A whole number as it is before a table turns it into a float: 1.0 and 1e+00 are 1."""
    if not _FLOAT.fullmatch(plain := name.replace("−", "-")) or re.fullmatch(r"\+[0-9]+", name):
        return name
    number = Decimal(plain.replace(",", "."))
    return str(int(number)) if number == int(number) else name


def one_spelling(labels: np.ndarray, classes: Collection[str] = ()) -> np.ndarray:
    """Labels that are one number get one name: that of `classes`, or else the shortest."""
    names = set(labels.tolist())
    ranked = [*sorted(names, key=lambda name: (len(name), name), reverse=True), *classes]
    chosen = {number_form(name): name for name in ranked}
    renamed = {name: name if name in classes else chosen[number_form(name)] for name in names}
    return np.array([renamed[label] for label in labels.tolist()], str)


def likeness(name: str) -> str:
    """Equal for names that may or may not be one class: 01 and 1, or Sea_lion and sea lion."""
    name = unicodedata.normalize("NFKC", name).casefold()
    if _NUMBER.fullmatch(name):
        return str(Decimal(name.replace(",", ".")).as_integer_ratio())
    return re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])", "", name)


def label_text(value: Any) -> str:
    """One label as text. A list of one, as multiple-choice forms give, is its item."""
    if isinstance(value, list) and len(value) <= 1:
        return label_text(value[0] if value else None)
    if value is None:
        return ""
    if isinstance(value, float | np.floating) and not np.isinf(value):
        return "" if value != value else str(int(value) if value == int(value) else value)
    return clean_name(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def _texts(values: Any, count: int, where: str) -> list[str]:
    if isinstance(values, list | tuple):
        shape, cells = (len(values),), [x.tolist() if hasattr(x, "tolist") else x for x in values]
    else:
        array = values if np.ma.isMaskedArray(values) else np.asarray(values)
        shape, cells = array.shape, array.ravel().tolist()
    if shape not in ((count,), (count, 1)):
        raise InputError(
            f"{where} has {count:,} images but labels of shape {shape}. "
            "Give one class name or number for each image."
        )
    for cell in cells:
        is_several = isinstance(cell, list | tuple | set | dict) and len(cell) > 1
        if is_several or isinstance(cell, dict) or str(cell).startswith(('{"', '[{"')):
            raise InputError(
                f"{where} has the label {cell!s:.80}, which is not one class. "
                "Give one class name or number for each image."
            )
    return [label_text(list(cell) if isinstance(cell, tuple) else cell) for cell in cells]
