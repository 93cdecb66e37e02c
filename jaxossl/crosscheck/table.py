"""The cross-check's result."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Row(NamedTuple):
    """`difference` is the largest absolute one, over the reference's largest absolute value."""

    part: str
    quantity: str
    difference: float
    tolerance: float | None
    passed: bool


class Table(list[Row]):
    """Rows that print as a table. `pandas.DataFrame(table)` takes it too."""

    def compare(
        self, part: str, quantity: str, ours: Any, theirs: Any, tolerance: float | None
    ) -> None:
        """Add a row for two arrays, or for two mappings of arrays with the same keys."""
        if isinstance(theirs, Mapping):
            keys = sorted({*ours, *theirs})
            ours, theirs = (np.concatenate([x[k].ravel() for k in keys]) for x in (ours, theirs))
        ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
        # A reference of zeros would prove nothing. It gives NaN or infinity, and so fails.
        with np.errstate(divide="ignore", invalid="ignore"):
            difference = float(abs(ours - theirs).max() / abs(theirs).max())
        passed = math.isfinite(difference) and (tolerance is None or difference <= tolerance)
        self.append(Row(part, quantity, difference, tolerance, passed))

    @property
    def failed(self) -> list[Row]:
        return [row for row in self if not row.passed]

    def __repr__(self) -> str:
        lines = [f"{'part':<13}{'quantity':<40}{'difference':>10}{'tolerance':>11}"]
        for part, quantity, difference, tolerance, passed in self:
            limit = "none" if tolerance is None else f"{tolerance:.0e}" if tolerance else "equal"
            verdict = "  FAILED" if not passed else "" if tolerance is None else "  ok"
            lines.append(f"{part:<13}{quantity:<40}{difference:>10.1e}{limit:>11}{verdict}")
        return "\n".join(lines)
