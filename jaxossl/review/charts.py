"""Where the marks of a chart go, in percent of its frame. The template draws them as SVG."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def over(cls, values: Sequence[float]) -> "Axis":
        low, high = min(values), max(values)
        flat = math.isclose(low, high, rel_tol=1e-7, abs_tol=1e-12)
        margin = (abs(low) / 10 or 1) if flat else 0
        return cls(low - margin, high + margin)

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def ticks(self, whole: bool = False) -> list[tuple[float, str]]:
        """The places and texts of a few round values."""
        least = max((self.high - self.low) / 5, whole)
        power = 10 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.at(n * step), f"{n * step:,.7g}") for n in counts]


@dataclass(frozen=True)
class Chart:
    """`shapes` holds a name and the points of an outline or a line, y running downwards."""

    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    shapes: list[tuple[str, str]]
    mark: float | None = None


def histogram(
    edges: Sequence[float], counts: Mapping[str, Sequence[int]], threshold: float | None
) -> Chart:
    x, y = Axis.over(edges), Axis(0, max(1, *itertools.chain(*counts.values())))
    corners = np.repeat(edges, 2).tolist()
    shapes = [
        (name, _points(x, y, corners, [0, *np.repeat(heights, 2).tolist(), 0]))
        for name, heights in counts.items()
    ]
    mark = None if threshold is None else x.at(threshold)
    return Chart(x.ticks(), y.ticks(whole=True), shapes, mark)


def curves(history: Sequence[Mapping[str, Any]]) -> dict[str, Chart]:
    """A chart for each logged quantity, with a line for each stage that logged it."""
    names = dict.fromkeys(name for entry in history for name in entry)
    charts = {}
    for name in (name for name in names if name not in ("step", "stage", "seconds")):
        entries = [entry for entry in history if math.isfinite(entry.get(name, math.nan))]
        if not entries:
            continue
        x, y = Axis.over([0, history[-1]["step"]]), Axis.over([entry[name] for entry in entries])
        shapes = []
        for stage, run in itertools.groupby(entries, key=lambda entry: entry["stage"]):
            line = list(run)
            line.append(line[-1])  # so that a single entry shows, as a dot
            shapes.append(
                (stage, _points(x, y, [e["step"] for e in line], [e[name] for e in line]))
            )
        charts[name] = Chart(x.ticks(whole=True), y.ticks(), shapes)
    return charts


def _points(x: Axis, y: Axis, xs: Sequence[float], ys: Sequence[float]) -> str:
    return " ".join(f"{x.at(a):g},{100 - y.at(b):g}" for a, b in zip(xs, ys, strict=True))
