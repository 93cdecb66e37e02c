"""Class names: from whatever the user stored them as, and in the order a person expects."""

import functools
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Set
from decimal import Decimal
from typing import Any

import numpy as np

from jaxossl.errors import InputError

log = logging.getLogger("jaxossl")
UNKNOWN = "unknown"  # the label of an image that belongs to no known class
_NO_LABEL = (
    r"((un|non|not([ _-]?yet)?)[ _-]?(labell?ed|annotated)|(no|without)[ _-]?(label|annotation)s?)"
)
_FILLER = r"[ _0-9()-]|images?|imgs?|photos?|pictures?|files?|samples?|data|set|pool|train"
# What pandas, R, databases, labeling tools and spreadsheets in several languages put for no label.
_MISSING = re.compile(
    r"|-?nan(\(ind\))?|NaN|NAN|NaT|NA_[a-z]+_|\\N|-?1[.,]#(IND|[QS]NAN)0*|Err:[0-9]{3}"
    r"|#[¡¿]?[^\W\d_a-z]{2,}([/_.' ][^\W_a-z]+)*\.?[!?]"  # such as #WERT! and #¡DIV/0!
    rf"|(?i:<NA>|\(blank\)|({_FILLER})*{_NO_LABEL}({_FILLER})*"
    r"|#(N/?A|N/A N/A|NV|N/D|N/B|N/V|I/T|Н/Д|YOK|(REF|VALUE|DIV/0|NULL|NUM|SPILL|CALC)!|NAME\?))"
)
# These are missing in a table, but a person may also choose one as the name of a class.
_MOSTLY_MISSING = re.compile(r"NA|NULL|[Nn]ull|(?i:n/a|n\.a\.?)")
# These are missing among words, but are classes among other signs.
_SIGNS = re.compile(r"[.?–—-]{1,3}|\[ ?\]|\{\}")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([,.' ])[0-9]{3}(\1[0-9]{3}){0,9}")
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
    marks = missing_marks(distinct, classes)
    meaning = dict.fromkeys(marks, "")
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
    _refuse_doubtful(set(texts), distinct - set(meaning), where, classes)
    for mark in sorted(marks):
        if mark != "-1" and not _MISSING.fullmatch(mark):
            log.warning(
                f"In {where}, {mark!r} is read as no label, for {texts.count(mark):,} images. "
                "If it is a class, give it another name."
            )
    return np.array([meaning.get(found[text], found[text]) for text in texts], str)


def _refuse_doubtful(
    texts: Set[str], names: Set[str], where: str, classes: Collection[str]
) -> None:
    """`texts` are as they were written, and `names` are those that would become classes."""
    signs = sorted(name for name in names if _SIGNS.fullmatch(name) and name not in classes)
    others = {name for name in {*names, *classes} if not _SIGNS.fullmatch(name)}
    if signs and others and not any(map(_is_sign, others)):
        raise InputError(
            f"In {where}, the label {signs[0]!r} may be a character's class, or stand for no "
            "label. For a class, write a word such as 'dash'. For no label, leave it empty."
        )
    for text in sorted(filter(_GROUPED.fullmatch, texts)):
        if number_form(text) != text and (whole := _ungrouped(text)) in texts:
            raise InputError(
                f"In {where}, the labels {text!r} and {whole!r} may be one class or two. "
                "Give them the same name, or clearly different ones."
            )


def _is_sign(name: str) -> bool:
    return bool(name) and not any(map(str.isalnum, name))


def _ungrouped(number: str) -> str:
    return re.sub("[,.' ]", "", number)


def missing_marks(names: Set[str], classes: Collection[str] = ()) -> set[str]:
    """Those of the distinct `names` that mean no label."""
    every = {*names, *classes}
    marks = {name for name in every if _MISSING.fullmatch(name) or _MOSTLY_MISSING.fullmatch(name)}
    signs = set(filter(_SIGNS.fullmatch, every))
    others = every - marks - signs - {"na", "-1"}
    are_words = 2 * sum(len(name) > 1 for name in others) > len(others)
    if (are_words and not any(map(_is_sign, others))) or (not others and len(signs) == 1):
        marks |= signs
    if "na" in names and sum(len(name) == 2 and name.isalpha() for name in others) < 2:
        marks.add("na")  # else a syllable, beside ka and ta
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
    """A number as it is before a table turns it into a float: 1.0 and 1e+00 are 1."""
    if not _FLOAT.fullmatch(plain := name.replace("−", "-")) or re.fullmatch(r"\+[0-9]+", name):
        return name
    number = Decimal(plain.replace(",", "."))
    if number == int(number):
        return str(int(number))
    # pandas and `tolist` widen a float32, which turns 0.1 into 0.10000000149011612.
    value = float(number)
    is_widened = len(number.as_tuple().digits) > 12 and float(np.float32(value)) == value
    return str(float(str(np.float32(value)))) if is_widened else name


def one_spelling(labels: np.ndarray, classes: Collection[str] = ()) -> np.ndarray:
    """Labels that are one number get one name: that of `classes`, or else the shortest."""
    names = set(labels.tolist())
    ranked = [*sorted(names, key=lambda name: (len(name), name), reverse=True), *classes]
    chosen = {number_form(name): name for name in ranked}
    renamed = {name: name if name in classes else chosen[number_form(name)] for name in names}
    return np.array([renamed[label] for label in labels.tolist()], str)


def likenesses(name: str) -> set[str]:
    """Names share one if they may or may not be one class: 01 and 1, or Sea_lion and sea lion."""
    name = unicodedata.normalize("NFKC", name).casefold()
    if listed := re.fullmatch(r"""\[(['"]?)(.+)\1\]""", name):  # a list of one, saved as text
        name = listed[2]
    # 1,000 is one or a thousand, by the country.
    return {_likeness(name), _likeness(_ungrouped(name) if _GROUPED.fullmatch(name) else name)}


def _likeness(name: str) -> str:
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
    if isinstance(values, list | tuple | Iterator):
        cells = [x.tolist() if hasattr(x, "tolist") else x for x in values]
        shape = (len(cells),)
    else:
        array = values if np.ma.isMaskedArray(values) else np.asarray(values)
        shape, cells = array.shape, array.ravel().tolist()
        if array.dtype == np.float16:  # its own digits, which `tolist` would add to
            cells = [cell and float(str(np.float16(cell))) for cell in cells]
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
