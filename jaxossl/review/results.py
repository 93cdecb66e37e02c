"""The files that a finished run leaves. metrics.json comes last, so it marks the run as done."""

import hashlib
import io
import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxossl.data import write_table
from jaxossl.evaluation.metrics import MEASURES, measure, share
from jaxossl.evaluation.scored import Findings
from jaxossl.paths import replacing
from jaxossl.review.candidates import find_candidates
from jaxossl.review.contents import review, skipped_images
from jaxossl.review.ranking import rank
from jaxossl.review.report import write_page
from jaxossl.review.stored import METRICS, POOL, REVIEW, SKIPPED, SUGGESTIONS, json_text

POOL_HASH = "pool_sha256"  # in review.json; it tells the run's own pool.csv from an edited one


def result_files(findings: Findings) -> dict[str, bytes]:
    """The contents of the run's tables, its review and its metrics, by file name."""
    candidates = find_candidates(findings)
    pool, reviewed = _csv(findings.pool.columns()), review(findings, candidates)
    test_notes = reviewed["duplicates"]["notes"] if reviewed["duplicates"] else []
    texts = {
        POOL: pool,
        SUGGESTIONS: json_text(rank(findings.pool, candidates)),
        REVIEW: json_text(reviewed | {POOL_HASH: table_hash(_encoded(pool))}),
        METRICS: json_text(run_metrics(findings, test_notes), indent=2),
    }
    if skipped := skipped_images(findings):
        texts[SKIPPED] = _csv({key: [image[key] for image in skipped] for key in skipped[0]})
    return {name: _encoded(text) for name, text in texts.items()}


def table_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _encoded(text: str) -> bytes:
    """A file name that is not Unicode appears in escapes."""
    return text.encode(errors="backslashreplace")


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, and the report if they hold all that it needs."""
    for name in sorted(files, key=lambda name: name == METRICS):
        if name == METRICS and REVIEW in files:
            write_page(folder, json.loads(files[METRICS]), json.loads(files[REVIEW]))
        if name in (POOL, SKIPPED):
            _set_aside(folder / name, files[name])
        with replacing(folder / name) as partial:
            partial.write_bytes(files[name])


def _set_aside(table: Path, content: bytes) -> None:
    """A table that differs from the new one may hold answers. Refusing would lose the results."""
    if table.is_file() and table.read_bytes() != content:
        names = (table.with_stem(f"{table.stem}-earlier-{n}") for n in itertools.count(1))
        kept = table.rename(next(name for name in names if not name.exists()))
        logging.getLogger("jaxossl").warning(f"The earlier {table} is now {kept.name}.")


def write_results(folder: Path, findings: Findings) -> dict[str, Any]:
    """Write the run's tables, its report and its metrics, and return the metrics."""
    write_files(folder, files := result_files(findings))
    return json.loads(files[METRICS])


def _csv(columns: Mapping[str, Any]) -> str:
    write_table(text := io.StringIO(), columns)
    return text.getvalue()


def run_metrics(findings: Findings, test_notes: Sequence[str] = ()) -> dict[str, Any]:
    """The contents of metrics.json."""
    pool, cutoff, estimate = findings.pool, findings.cutoff, findings.share
    estimate = estimate if len(pool.images) else None
    comparison = findings.comparison
    labels_only = comparison and {
        "accuracy": comparison.labels_only,
        "auroc": comparison.labels_only_auroc,
        "with_pool": comparison.with_pool,
        "on": comparison.on,
        "count": comparison.count,
    }
    kept = None if cutoff.kept_low is None else [cutoff.kept_low, cutoff.kept_high]
    test: dict[str, Any] = dict.fromkeys(MEASURES)
    if findings.test is not None:
        test = measure(findings.test) | {"notes": test_notes}
    metrics = {
        "method": findings.method,
        "backbone": findings.backbone,
        "classes": findings.labeled.classes,
        "steps": findings.steps,
        "seconds": round(findings.seconds, 2),
        "labeled": {
            "images": len(findings.labeled.images),
            "skipped": len(findings.labeled.images.skipped),
        },
        "held_out": {"accuracy": findings.held_out_accuracy, "count": findings.held_out_count},
        "labels_only": labels_only,
        "cutoff": {"threshold": cutoff.threshold, "source": cutoff.source, "kept_interval": kept},
        "pool": {
            "images": len(pool.images),
            "unknown_share": estimate and estimate.estimate,
            "unknown_share_interval": estimate and [estimate.low, estimate.high],
            "flagged": share(pool.is_unknown),
            "auroc": None if pool.images.labels is None else measure(pool)["auroc"],
            "skipped": len(pool.images.skipped),
        },
        "test": test,
        "notes": [*test_notes, *findings.notes],
    }
    # Through JSON, so that callers get just what the file holds: NaN and infinity become null.
    text = json.dumps(metrics, default=lambda number: number.item())
    return json.loads(text, parse_constant=lambda _: None)
