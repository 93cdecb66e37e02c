"""A study's summary as Markdown, LaTeX and CSV columns. Users' text stays text in each."""

import datetime
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from jaxossl.studies.results import MEASURES, Result
from jaxossl.studies.summary import Estimate, Row

Columns = dict[str, list[Any]]
SHOWN = ("accuracy", "auroc", "outlier_auroc", "open_accuracy", "pool_auroc")
COMPARED = ("accuracy", "auroc")
TEXT_COLUMNS = ("Setting", "Method")
BLANK = "–"
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "{}$&#_%"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\, these would be options
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "Δ": r"$\Delta$", "−": "$-$", "×": r"$\times$", BLANK: "--"}
)


def readable(rows: Sequence[Row]) -> Columns:
    """The columns for a reader, in percent. Those with nothing to show are left out."""
    columns = {
        "Setting": [row.setting or BLANK for row in rows],
        "Mismatch": [BLANK if row.mismatch is None else f"{row.mismatch:g}" for row in rows],
        "Method": [row.variant for row in rows],
        "Runs": [f"{r.runs}" if r.runs == r.planned else f"{r.runs} of {r.planned}" for r in rows],
    }
    for name in SHOWN:
        title = MEASURES[name][-1]
        columns[title] = [_percent(row.numbers[name], row.runs) for row in rows]
        if name in COMPARED:
            columns[f"Δ {title}"] = [_percent(row.gains[name], row.runs, "+") for row in rows]
    times = (row.numbers["seconds"].mean for row in rows)
    columns["Time"] = [BLANK if t is None else str(datetime.timedelta(0, round(t))) for t in times]
    return {title: cells for title, cells in columns.items() if set(cells) != {BLANK}}


def _percent(estimate: Estimate, runs: int, sign: str = "") -> str:
    if estimate.mean is None:
        return BLANK
    spread = "" if estimate.spread is None else f" ± {100 * estimate.spread:.1f}"
    count = "" if estimate.count == runs else f" (n={estimate.count})"
    return f"{100 * estimate.mean:{sign}z.1f}{spread}{count}".replace("-", "−")


def markdown(columns: Columns, caption: str, warnings: Sequence[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _one_line(text))

    header, *body = _padded(columns, escape)
    rule = [
        "-" * len(cell) if title in TEXT_COLUMNS else "-" * (len(cell) - 1) + ":"
        for title, cell in zip(columns, header, strict=True)
    ]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *body))
    listed = "\n".join(f"- **Warning.** {escape(warning)}" for warning in warnings)
    return "\n\n".join(filter(None, (table, escape(caption), listed))) + "\n"


def latex(columns: Columns, caption: str, warnings: Sequence[str]) -> str:
    """A fragment for `\\input`. It needs no package."""

    def escape(text: str) -> str:
        return _one_line(text).translate(_LATEX)

    header, *body = (" & ".join(cells) + r" \\" for cells in _padded(columns, escape))
    alignment = "".join("l" if title in TEXT_COLUMNS else "r" for title in columns)
    table = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    notes = [escape(caption), *(rf"\textbf{{Warning.}} {escape(text)}" for text in warnings)]
    return "\n\n".join(["\n".join([*table, r"\end{tabular}"]), *notes]) + "\n"


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _padded(columns: Columns, escape: Callable[[str], str]) -> list[tuple[str, ...]]:
    """The header and the rows, with each column's cells equally wide."""
    padded = []
    for title, cells in columns.items():
        texts = [escape(text) for text in (title, *cells)]
        width, pad = max(map(len, texts)), str.ljust if title in TEXT_COLUMNS else str.rjust
        padded.append([pad(text, width) for text in texts])
    return list(zip(*padded, strict=True))


def exact(rows: Sequence[Row]) -> Columns:
    """Every number of the summary, as unrounded fractions."""
    names = "setting", "mismatch", "variant", "runs", "planned"
    columns = {name: [getattr(row, name) for row in rows] for name in names}
    for name in (*MEASURES, "seconds"):
        columns[f"{name}_mean"] = [row.numbers[name].mean for row in rows]
        columns[f"{name}_std"] = [row.numbers[name].spread for row in rows]
        if name in MEASURES:
            columns[f"{name}_difference_mean"] = [row.gains[name].mean for row in rows]
            columns[f"{name}_difference_std"] = [row.gains[name].spread for row in rows]
            columns[f"{name}_pairs"] = [row.gains[name].count for row in rows]
    return columns


def by_run(results: Sequence[Result]) -> Columns:
    rows = [
        asdict(result.entry)
        | result.numbers
        | {k: result.traits[k] for k in ("backbone", "budget", "views", "optimiser")}
        for result in results
    ]
    return {name: [row[name] for row in rows] for name in (rows[0] if rows else ["folder"])}
