"""The files that a finished run leaves. metrics.json comes last, so it marks the run as done."""

import io
import json
from collections.abc import Mapping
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


def result_files(findings: Findings) -> dict[str, bytes]:
    """The contents of the run's tables, its review and its metrics, by file name."""
    candidates = find_candidates(findings)
    texts = {
        POOL: _csv(findings.pool.columns()),
        SUGGESTIONS: json_text(rank(findings.pool, candidates)),
        REVIEW: json_text(review(findings, candidates)),
        METRICS: json_text(run_metrics(findings), indent=2),
    }
    if skipped := skipped_images(findings):
        texts[SKIPPED] = _csv({key: [image[key] for image in skipped] for key in skipped[0]})
    # A file name that is not Unicode appears in escapes.
    return {name: text.encode(errors="backslashreplace") for name, text in texts.items()}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, and the report if they hold all that it needs."""
    for name in sorted(files, key=lambda name: name == METRICS):
        if name == METRICS and REVIEW in files:
            write_page(folder, json.loads(files[METRICS]), json.loads(files[REVIEW]))
        with replacing(folder / name) as partial:
            partial.write_bytes(files[name])


def write_results(folder: Path, findings: Findings) -> dict[str, Any]:
    """Write the run's tables, its report and its metrics, and return the metrics."""
    write_files(folder, files := result_files(findings))
    return json.loads(files[METRICS])


def _csv(columns: Mapping[str, Any]) -> str:
    write_table(text := io.StringIO(), columns)
    return text.getvalue()


def run_metrics(findings: Findings) -> dict[str, Any]:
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
        "test": dict.fromkeys(MEASURES) if findings.test is None else measure(findings.test),
        "notes": findings.notes,
    }
    # Through JSON, so that callers get just what the file holds: NaN and infinity become null.
    text = json.dumps(metrics, default=lambda number: number.item())
    return json.loads(text, parse_constant=lambda _: None)
