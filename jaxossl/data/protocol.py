"""The settings that turn a labeled data set into an open-set experiment."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxossl.errors import InputError
from jaxossl.settings import Count, Fraction, check_fields

OUTLIERS = "test_outliers: "  # a test outlier's label is this, then its source


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """The `protocol:` mapping of a config.

    Attributes:
        dataset: A TFDS name, or tiny_imagenet. Data given with --data takes its place.
        test_split: The TFDS split to test on.
        known_classes: Class ids or names, or a count to take the first classes.
        class_names: The data set's classes in order of id, for copies that have only ids or names.
        class_count: How many classes a folder needs before its sorted order can stand for ids.
        labels_per_class: Labels drawn from each known class.
        label_share: Share of all known-class images to label, drawn without regard to class.
        pool_size: A pool of this size, as in PAF. With null the pool grows, as in WAD: it has
            every known-class image left, and as many unknown ones as the mismatch asks for.
        mismatch: The unknown share of the pool.
        unknown_count: The number of unknown images in the pool. Used when mismatch is null.
        unknown_sources: Where unknown images come from, in place of the data set's other classes:
            tfds:NAME:SPLIT, a path, gaussian or uniform.
        test_outliers: Sources of the same kinds, whose images join the test set alone. Each gives
            at most as many as the data set's test split has, and is measured by itself.
        image_size: The side that images are scaled to; null leaves the choice to the run.
        split_file: A JSON file that lists the labeled, pool and test images, in place of a draw.
    """

    dataset: str | None = None
    test_split: str = "test"
    known_classes: int | tuple[int | str, ...] | None = None
    class_names: tuple[str, ...] = ()
    class_count: int | None = None
    labels_per_class: int | None = None
    label_share: Fraction | None = None
    pool_size: Count | None = None
    mismatch: Fraction | None = None
    unknown_count: Count | None = None
    unknown_sources: tuple[str, ...] = ()
    test_outliers: tuple[str, ...] | None = None
    image_size: int | None = None
    split_file: str | None = None

    def __post_init__(self) -> None:
        for key in ("known_classes", "class_names", "unknown_sources", "test_outliers"):
            if isinstance(value := getattr(self, key), str):
                object.__setattr__(self, key, (value,))
        check_fields(self, "protocol.")
        for key in ("class_names", "unknown_sources"):
            self._require(key, _is_list_of(getattr(self, key), str), "a list of names")
        self._check_known_classes()
        if self.test_outliers is not None:
            self._check_test_outliers(self.test_outliers)
        if self.split_file is None:
            self._check_draw()

    def _check_known_classes(self) -> None:
        known = self.known_classes
        if isinstance(known, Sequence):
            valid = _is_list_of(known, int, str) and len(set(known)) == len(known) >= 2
        else:
            valid = (type(known) is int and known >= 2) or (known is None and bool(self.split_file))
        self._require("known_classes", valid, "two or more distinct ids or names, or their count")

    def _check_test_outliers(self, sources: tuple[str, ...]) -> None:
        valid = _is_list_of(sources, str) and len(set(sources)) == len(sources)
        self._require("test_outliers", valid, "a list of distinct sources")
        if both := [source for source in sources if source in self.unknown_sources]:
            raise InputError(
                f"{both[0]} is under both protocol.test_outliers and unknown_sources, but test "
                "outliers must be of a kind that the pool never held. Remove it from one."
            )

    def _check_draw(self) -> None:
        if (self.labels_per_class is None) == (self.label_share is None):
            raise InputError(
                "Set one of protocol.labels_per_class and protocol.label_share, "
                "and set the other to null."
            )
        if self.mismatch is None and self.unknown_count is None:
            raise InputError("The pool is undefined. Set protocol.mismatch or unknown_count.")
        if self.mismatch is None and self.pool_size is not None:
            fits = (self.unknown_count or 0) <= self.pool_size
            self._require("unknown_count", fits, f"at most pool_size, {self.pool_size}")

    def _require(self, key: str, valid: bool, expected: str) -> None:
        if not valid:
            raise InputError(f"protocol.{key} is {getattr(self, key)!r}. It must be {expected}.")


def _is_list_of(value: Any, *types: type) -> bool:
    return isinstance(value, tuple) and all(type(item) in types for item in value)
