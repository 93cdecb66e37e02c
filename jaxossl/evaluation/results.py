"""The files that a finished run leaves. metrics.json comes last, so it marks the run as done."""

import json
from pathlib import Path
from typing import Any

from jaxossl.data import write_table
from jaxossl.evaluation.metrics import MEASURES, measure, share
from jaxossl.evaluation.scored import Findings
from jaxossl.evaluation.summary import evaluation_summary, summary
from jaxossl.paths import replacing

__all__ = ["evaluation_summary", "summary", "write_results"]


def write_results(folder: Path, findings: Findings) -> dict[str, Any]:
    """Write the run's tables, its report and its metrics, and return the metrics."""
    metrics = run_metrics(findings)
    write_table(folder / "pool.csv", findings.pool.columns())
    if skipped := findings_skipped(findings):
        columns = zip(("path", "set", "reason"), zip(*skipped, strict=True), strict=True)
        write_table(folder / "skipped.csv", dict(columns))
    with replacing(folder / "metrics.json") as partial:
        partial.write_text(json.dumps(metrics, indent=2, allow_nan=False) + "\n")
    return metrics


def findings_skipped(findings: Findings) -> list[tuple[str, str, str]]:
    sets = {"labeled": findings.labeled, "pool": findings.pool, "test": findings.test}
    return [
        (path, name, reason)
        for name, scored in sets.items()
        if scored is not None
        for path, reason in scored.images.skipped
    ]


def run_metrics(findings: Findings) -> dict[str, Any]:
    """The contents of metrics.json."""
    pool, cutoff, estimate = findings.pool, findings.cutoff, findings.share
    estimate = estimate if len(pool.images) else None
    comparison = findings.comparison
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
        "labels_only": comparison
        and {
            "accuracy": comparison.labels_only,
            "auroc": comparison.labels_only_auroc,
            "with_pool": comparison.with_pool,
            "on": comparison.on,
            "count": comparison.count,
        },
        "cutoff": {
            "threshold": cutoff.threshold,
            "source": cutoff.source,
            "kept_interval": None
            if cutoff.kept_low is None
            else [cutoff.kept_low, cutoff.kept_high],
        },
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
