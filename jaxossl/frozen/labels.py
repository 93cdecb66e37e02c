"""The labels as the recipe uses them: grouped by copy, moved to the pool's source, and in folds."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxossl.calibration import other_source
from jaxossl.calibration.near_copies import copy_groups, first_of_each
from jaxossl.frozen.geometry import Features

NEVER = -1  # the fold of a label that cannot be hidden


@dataclass(frozen=True)
class Labels:
    """The given labels come first, with those from another source moved to the pool's.

    The moved ones then follow again as they were given, so that images of their source are known.

    Attributes:
        groups: Near-copies share a group, which is hidden as a whole and counts as one label.
        first: One label of each group.
        like_pool: The labels that show how the pool's known images score.
        notes: Sentences for the user.
    """

    features: Features
    classes: Int[np.ndarray, " labeled"]
    groups: Int[np.ndarray, " labeled"]
    first: Bool[np.ndarray, " labeled"]
    like_pool: Bool[np.ndarray, " labeled"]
    notes: tuple[str, ...]

    @property
    def counts(self) -> Int[np.ndarray, " classes"]:
        """The distinct labels of each class."""
        return np.bincount(self.classes[self.first])

    @property
    def shares(self) -> Float[np.ndarray, " labeled"]:
        """Each label's part of its group."""
        return (1 / np.bincount(self.groups)[self.groups]).astype(np.float32)

    def folds(self, most: int) -> Int[np.ndarray, " labeled"]:
        """Each label's fold. Groups are dealt class by class, so every fold keeps every class."""
        rows = np.flatnonzero(self.first & self.like_pool & (self.counts > 1)[self.classes])
        rows = rows[np.argsort(self.classes[rows], kind="stable")]
        # No more folds than labels a class, so that each fold takes from all classes alike.
        count = min(most, np.bincount(self.classes[rows], minlength=1).max().clip(2))
        of_group = np.full(self.groups.max() + 1, NEVER)
        of_group[self.groups[rows]] = np.arange(len(rows)) % count
        return of_group[self.groups]


def arrange(features: Features, classes: Int[np.ndarray, " labeled"], pool: Features) -> Labels:
    """From unit-length features in random order. `pool` holds no copy of a label."""
    groups = copy_groups(features, classes, pool)
    first = first_of_each(groups)
    sources = other_source.compare_sources(features, classes, groups, pool)
    foreign, moved = sources.foreign, features.copy()
    if foreign.any():
        moved[foreign] = other_source.moved_to_pool(features[foreign], pool)
        # Labels from the pool prove that it holds the known classes. Otherwise that takes a test.
        if sources.like_pool.all() and not other_source.pool_holds_classes(moved, classes, pool):
            foreign, moved = np.zeros_like(foreign), features
    again = np.zeros(foreign.sum(), bool)
    return Labels(
        np.concatenate([moved, features[foreign]]),
        np.r_[classes, classes[foreign]],
        np.r_[groups, groups[foreign]],
        np.r_[first, again],
        np.r_[sources.like_pool, again],
        sources.notes,
    )
