"""Which images are labeled, which form the pool, and which are kept for testing."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxossl.data.labels import natural_order
from jaxossl.data.opening import open_source
from jaxossl.data.source import Source, check_same_kind, concatenate
from jaxossl.errors import InputError

logger = logging.getLogger("jaxossl")
UNKNOWN = "unknown"


@dataclass(frozen=True, eq=False)
class Split:
    """The data of one run.

    Attributes:
        classes: The known classes. Every label of `labeled` is one of them.
        pool: Has no labels, so training cannot see them.
        test: Its labels that are not in `classes` count as unknown.
        pool_truth: The pool's class names, where a protocol knows them. For evaluation only.
        declared_unknown: The pool images that the user labeled `unknown`.
    """

    classes: tuple[str, ...]
    labeled: Source
    pool: Source
    test: Source | None
    pool_truth: np.ndarray | None
    declared_unknown: np.ndarray


def user_split(labeled: Any, unlabeled: Any = None, test: Any = None) -> Split:
    """The split of a user's own data. Each argument is anything that `open_source` takes."""
    pool = open_source([] if unlabeled is None else unlabeled, labeled=False)
    answers = open_source(labeled, labeled=True, pool=pool)
    assert answers.labels is not None
    is_unknown = np.strings.lower(answers.labels) == UNKNOWN
    has_class = (answers.labels != "") & ~is_unknown
    classes = tuple(natural_order(answers.labels[has_class]))
    _check_classes(classes)
    check_same_kind([answers, pool])

    declared = np.zeros(len(pool), bool)
    if not has_class.all():
        in_pool = set(pool.identities())
        is_new = np.array([identity not in in_pool for identity in answers.identities()])
        pool = concatenate([pool, answers.select(is_new & ~has_class).with_labels(None)])
        unknowns = set(answers.select(is_unknown).identities())
        declared = np.array([identity in unknowns for identity in pool.identities()], bool)
    if not len(pool):
        if unlabeled is not None:
            logger.warning("Found no unlabeled images, so only the labeled ones are used.")
        pool = answers.select([]).with_labels(None)  # of the same kind, so that it loads alike

    test_source = None if test is None else open_test(test, classes)
    if test_source is not None:
        check_same_kind([answers, test_source])
    return Split(classes, answers.select(has_class), pool, test_source, None, declared)


def open_test(x: Any, classes: Sequence[str]) -> Source:
    """Open labeled test images, checking that their class names line up with a model's."""
    test = open_source(x, labeled=True)
    assert test.labels is not None
    names = set(test.labels.tolist())
    if not names - {""}:
        raise InputError("The test set has no labeled images. Give each test image a label.")
    spelled = {_spelling(name): name for name in classes}
    for name in natural_order(names - set(classes)):
        if known := spelled.get(_spelling(name)):
            raise InputError(
                f"The test class {name!r} is spelled almost like the labeled class {known!r}, "
                "and would count as unknown. Give them the same name, or clearly different ones."
            )
    if names.isdisjoint(classes):
        logger.warning(
            f"No test class ({_some(natural_order(names))}) is a labeled class ({_some(classes)}), "
            "so every test image counts as unknown. If that is not meant, make the names match."
        )
    if "" in names:
        logger.warning(f"Leaving out {(test.labels == '').sum():,} test images with no label.")
    return test.select(test.labels != "")


def _check_classes(classes: Sequence[str]) -> None:
    if len(classes) < 2:
        found = f"only one class, {classes[0]!r}" if classes else "no class"
        raise InputError(f"The labeled images have {found}. Label images of at least two classes.")
    spelled: dict[str, str] = {}
    for name in classes:
        if (other := spelled.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"The labels {other!r} and {name!r} differ only in letter case. "
                "Give them the same name, or clearly different ones."
            )


def _spelling(name: str) -> str:
    """Without what a spreadsheet or a file system may change: case, and leading zeros."""
    return (name.lstrip("0") or "0") if name.isdigit() else name.casefold()


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
