"""Which images are labeled, which form the pool, and which are kept for testing."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxossl.data.images import ImageFormat
from jaxossl.data.labels import class_numbers, has_class, likenesses, natural_order
from jaxossl.data.opening import is_table, open_source
from jaxossl.data.source import Source, check_same_kind, concatenate
from jaxossl.errors import InputError, some

log = logging.getLogger("jaxossl")


class SplitArrays(NamedTuple):
    """A split in memory. Images are uint8, of shape (N, size, size, channels).

    A label is a position in `Split.classes`, or −1 for an unknown class. `pool_labels` is the truth
    that only a protocol knows, and is for evaluation alone. What a split lacks is None.
    """

    labeled: np.ndarray
    labels: np.ndarray
    pool: np.ndarray
    pool_labels: np.ndarray | None
    test: np.ndarray | None
    test_labels: np.ndarray | None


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

    @classmethod
    def of(
        cls, classes: Sequence[str], labeled: Source, pool: Source, test: Source | None
    ) -> "Split":
        """With nothing declared unknown. Any labels that `pool` has become its hidden truth."""
        hidden, declared = pool.with_labels(None), np.zeros(len(pool), bool)
        return cls(tuple(classes), labeled, hidden, test, pool.labels, declared)

    def describe_classes(self) -> str:
        """Every class with its count of labels, so that a stray one shows before the long work."""
        assert self.labeled.labels is not None
        counts = Counter(self.labeled.labels.tolist())
        listed = ", ".join(f"{name} ({counts[name]:,})" for name in self.classes)
        declared = int(self.declared_unknown.sum())
        return f"Classes: {listed}." + f" Labeled as unknown: {declared:,}." * bool(declared)

    def native_format(self) -> ImageFormat:
        """The labeled images' size, in colour if they or the pool's are."""
        labeled = self.labeled.native_format()
        both = concatenate([self.labeled, self.pool]).native_format()
        return replace(labeled, channels=max(labeled.channels, both.channels))

    def arrays(self, image_size: int | None = None) -> SplitArrays:
        """Decode every part, by default at the labeled images' size, for your own training loop.

        Images that cannot be read are left out, with a warning.
        """
        format = self.native_format()
        format = format if image_size is None else replace(format, size=image_size)

        def load(source: Source | None) -> tuple[Any, Any]:
            if source is None:
                return None, None
            found = source.load(format)
            if found.skipped:
                log.warning(f"Skipping {found.first_skipped()}.")
            names = found.labels
            return found.images, None if names is None else class_numbers(names, self.classes)

        pool = self.pool.with_labels(self.pool_truth)
        return SplitArrays(*load(self.labeled), *load(pool), *load(self.test))


def user_split(
    labeled: Any, unlabeled: Any = None, test: Any = None, *, known: Collection[str] = ()
) -> Split:
    """The split of a user's own data, from anything that `open_source` takes.

    Args:
        known: The classes of a run that is being resumed, which keep their names.
    """
    # Tables are opened last, as their row numbers refer to the pool that the rest makes up.
    items = labeled if isinstance(labeled, list) else [labeled]
    items = [
        item if is_table(item) else open_source(item, labeled=True, classes=known) for item in items
    ]
    others = concatenate([item for item in items if isinstance(item, Source)])
    given = open_source([] if unlabeled is None else unlabeled, labeled=False)
    named = set() if others.labels is None else set(others.labels.tolist()) - {""}
    named |= set(known)
    answers = open_source(items, labeled=True, pool=_grow_pool(given, others), classes=named)
    assert answers.labels is not None
    is_known = has_class(answers.labels)
    classes = tuple(natural_order(answers.labels[is_known]))
    _check_classes(classes)
    check_same_kind([answers, given])

    pool = _grow_pool(given, answers)
    declared = np.zeros(len(pool), bool)
    if unknowns := set(answers.select(~is_known & (answers.labels != "")).identities()):
        declared = np.array([identity in unknowns for identity in pool.identities()])
    if not len(pool):
        if unlabeled is not None:
            log.warning("Found no unlabeled images, so only the labeled ones are used.")
        pool = answers.select([]).with_labels(None)  # of the same kind, so that it loads alike

    test_source = None if test is None else open_test(test, classes)
    if test_source is not None:
        check_same_kind([answers, test_source])
    return Split(classes, answers.select(is_known), pool, test_source, None, declared)


def _grow_pool(pool: Source, answers: Source) -> Source:
    """Add the images that have no class and are not yet in the pool."""
    if answers.labels is None or has_class(answers.labels).all():
        return pool
    classless = answers.select(~has_class(answers.labels)).with_labels(None)
    present = set(pool.identities())
    is_new = [identity not in present for identity in classless.identities()]
    return concatenate([pool, classless.select(is_new)])


def open_test(x: Any, classes: Sequence[str]) -> Source:
    """Open labeled test images, checking that their class names line up with a model's."""
    test = open_source(x, labeled=True, classes=classes)
    assert test.labels is not None
    names = set(test.labels.tolist())
    if not names - {""}:
        raise InputError("The test set has no labeled images. Give each test image a label.")
    spelled = {form: name for name in classes for form in likenesses(name)}
    for name in natural_order(names - set(classes)):
        if known := min((spelled[form] for form in likenesses(name) & set(spelled)), default=""):
            raise InputError(
                f"The test class {name!r} is spelled almost like the labeled class {known!r}, "
                "and would count as unknown. Give them the same name, or clearly different ones."
            )
    if names.isdisjoint(classes):
        log.warning(
            f"No test class ({some(natural_order(names))}) is a labeled class ({some(classes)}), "
            "so every test image counts as unknown. If that is not meant, make the names match."
        )
    if "" in names:
        log.warning(f"Leaving out {(test.labels == '').sum():,} test images with no label.")
    return test.select(test.labels != "")


def _check_classes(classes: Sequence[str]) -> None:
    if len(classes) < 2:
        found = f"only one class, {classes[0]!r}" if classes else "no class"
        raise InputError(f"The labeled images have {found}. Label images of at least two classes.")
    spelled: dict[str, str] = {}
    for name in classes:
        if others := {spelled.setdefault(form, name) for form in likenesses(name)} - {name}:
            other = min(others)
            detail = "letter case" if other.casefold() == name.casefold() else "their spelling"
            raise InputError(
                f"The labels {other!r} and {name!r} differ only in {detail}, so they may be one "
                "class or two. "
                "Give them the same name, or clearly different ones."
            )
