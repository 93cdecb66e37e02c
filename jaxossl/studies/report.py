"""Writes a study's tables, and its plot against mismatch."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxossl.data import write_table
from jaxossl.paths import replacing, write_text
from jaxossl.runs.outputs import check_replaceable, remember
from jaxossl.studies import tables
from jaxossl.studies.results import MEASURES, Results, grouped, read_results
from jaxossl.studies.summary import Row, baseline_of, summarise

FILES = ("report.md", "report.tex", "report.csv", "runs.csv", "report.png")
MARKERS = "osD^vP"
LEGEND_ROWS = 20


def write_study_report(folder: Path, overwrite: bool = False) -> str:
    """Write report.md, .tex, .csv, .png and runs.csv into `folder`, and return the Markdown."""
    results = read_results(folder)
    rows = summarise(results)
    content = tables.readable(rows), _caption(results), results.warnings
    texts = {"report.md": tables.markdown(*content), "report.tex": tables.latex(*content)}
    with contextlib.ExitStack() as stack:  # no file is replaced unless all may be
        new = {name: stack.enter_context(replacing(folder / name)) for name in FILES}
        for name, text in texts.items():
            write_text(new[name], text)
        write_table(new["report.csv"], tables.exact(rows))
        write_table(new["runs.csv"], tables.by_run(results.finished))
        figure = plot(rows, baseline_of(results.entries))
        figure.savefig(new["report.png"], dpi=150, bbox_inches="tight")
        for name, partial in new.items():
            remember(partial, "report")  # first, so that an equal file from elsewhere is ours too
            check_replaceable(folder / name, overwrite, "report")
    return texts["report.md"]


def _caption(results: Results) -> str:
    sentences = [
        "In percent: mean ± standard deviation over seeds. Time is the mean training time."
    ]
    if baseline := baseline_of(results.entries):
        sentences.append(f"Δ is the difference from {baseline}, paired by seed and split.")
    for trait in ("backbone", "budget", "views", "optimiser", "devices"):
        if values := dict.fromkeys(result.traits[trait] for result in results.finished):
            sentences.append(f"{trait.capitalize()}: {'; '.join(values)}.")
    return " ".join(sentences)


def plot(rows: Sequence[Row], baseline: str | None) -> Any:
    """A figure of accuracy and AUROC against mismatch, with bars of one standard deviation."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    has_auroc = any(row.numbers["auroc"].count for row in rows)
    names = "accuracy", "auroc" if has_auroc else "pool_auroc"
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    palette = colormaps["tab20"].colors  # type: ignore[attr-defined]
    colours = [*palette[::2], *palette[1::2]]
    series = grouped(rows, lambda row: f"{row.variant} {row.setting}".strip())
    mismatches = sorted({row.mismatch for row in rows if row.mismatch is not None})
    for axes, name in zip(figure.subplots(1, 2), names, strict=True):
        for number, line in enumerate(series.values()):
            points = [(row.mismatch or 0, row.numbers[name]) for row in line]
            is_baseline = line[0].variant == baseline
            axes.errorbar(
                [mismatch for mismatch, _ in points],
                [math.nan if point.mean is None else 100 * point.mean for _, point in points],
                [100 * (point.spread or 0) for _, point in points],
                color="black" if is_baseline else colours[number % len(colours)],
                linestyle="--" if is_baseline else "-",
                marker=MARKERS[number % len(MARKERS)],
            )
        axes.set(xlabel="Mismatch" if mismatches else "", ylabel=f"{MEASURES[name][-1]} (%)")
        axes.set_xticks(mismatches)
        axes.grid(alpha=0.3)
    if series:
        columns = math.ceil(len(series) / LEGEND_ROWS)
        place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": columns}
        legend = figure.legend(axes.containers, [" "] * len(series), **place)
        # Given as labels, names would be read as formulas, or hidden for a leading underscore.
        for text, label in zip(legend.get_texts(), series, strict=True):
            text.set(text=label, parse_math=False)
    return figure
