"""report.html: one page that needs no other file, no script and no network."""

import functools
import hashlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from jaxossl.errors import InputError
from jaxossl.paths import replacing
from jaxossl.review import charts
from jaxossl.review.stored import METRICS, REPORT, REVIEW, read_json
from jaxossl.review.summary import percent, span
from jaxossl.training.history_file import HISTORY, read_history

_STAMP = re.compile(rb"<!-- jaxossl ([0-9a-f]{64}) -->\n")


def write_report(folder: Path, overwrite: bool = False) -> Path:
    """Build a finished run's page again, from its folder alone."""
    metrics, review = read_json(folder / METRICS), read_json(folder / REVIEW)
    if not overwrite and (folder / REPORT).is_file() and not _is_unedited(folder / REPORT):
        raise InputError(
            f"{folder / REPORT} has been edited, so it is kept. Move it, or give --overwrite."
        )
    try:
        return write_page(folder, metrics, review)
    except (KeyError, TypeError, ValueError, jinja2.UndefinedError) as error:
        raise InputError(
            f"The results in {folder} are damaged or were not written by this version of jaxossl "
            f"({error!r}). Restore them from a copy, or upgrade jaxossl."
        ) from error


def write_page(folder: Path, metrics: Mapping[str, Any], review: Mapping[str, Any]) -> Path:
    history, counts = read_history(folder / HISTORY), review["histograms"]

    def histogram(*names: str) -> charts.Chart:
        chosen = {name: counts[name] for name in names}
        return charts.histogram(counts["edges"], chosen, metrics["cutoff"]["threshold"])

    page = _template().render(
        **metrics,
        review=review,
        run=folder.resolve().name,
        verdict=metrics["labels_only"] and pool_verdict(metrics["labels_only"]),
        pool_chart=histogram("kept", "flagged"),
        test_chart=histogram("known", "unknown") if "known" in counts else None,
        curves=charts.curves(history),
        stages=list(dict.fromkeys(entry["stage"] for entry in history)),
    )
    content = page.encode(errors="backslashreplace") + b"\n"
    with replacing(folder / REPORT) as partial:
        stamp = f"<!-- jaxossl {hashlib.sha256(content).hexdigest()} -->\n"
        partial.write_bytes(content + stamp.encode())
    return folder / REPORT


def _is_unedited(page: Path) -> bool:
    """A page ends with a hash of itself. Those of older versions are known only by their look."""
    content = page.read_bytes()
    if b"<!-- jaxossl " not in content:
        return not content or (b"Content-Security-Policy" in content and b"jaxossl" in content)
    stamp = _STAMP.search(content)
    rest = _STAMP.sub(b"", content)
    return stamp is not None and stamp[1].decode() == hashlib.sha256(rest).hexdigest()


def pool_verdict(comparison: Mapping[str, Any]) -> str:
    """Whether accuracy "rose" or "fell" by two standard errors; if not, "unclear".

    The two accuracies are taken as independent, which errs on the side of "unclear".
    """
    ours, alone = comparison["with_pool"], comparison["accuracy"]
    mean = (ours + alone) / 2
    if abs(ours - alone) <= 2 * math.sqrt(2 * mean * (1 - mean) / max(1, comparison["count"])):
        return "unclear"
    return "rose" if ours > alone else "fell"


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxossl.review"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "span": span, "number": "{:,}".format}
    return environment.get_template("report.html")
