"""The files that a finished run leaves. metrics.json comes last, so it marks the run as done."""

import json
from pathlib import Path
from typing import Any

from jaxossl.data import write_table
from jaxossl.evaluation.metrics import MEASURES, measure, share
from jaxossl.evaluation.scored import Findings
from jaxossl.review.candidates import find_candidates
from jaxossl.review.contents import review, skipped_images
from jaxossl.review.ranking import rank
from jaxossl.review.report import write_page
from jaxossl.review.stored import METRICS, POOL, REVIEW, SKIPPED, SUGGESTIONS, write_json


def write_results(folder: Path, findings: Findings) -> dict[str, Any]:
    """Write the run's tables, its report and its metrics, and return the metrics."""
    write_table(folder / POOL, findings.pool.columns())
    if skipped := skipped_images(findings):
        columns = {key: [image[key] for image in skipped] for key in skipped[0]}
        write_table(folder / SKIPPED, columns)
    candidates = find_candidates(findings)
    write_json(folder / SUGGESTIONS, rank(findings.pool, candidates))
    metrics, reviewed = run_metrics(findings), review(findings, candidates)
    write_json(folder / REVIEW, reviewed)
    write_page(folder, metrics, reviewed)
    write_json(folder / METRICS, metrics, indent=2)
    return metrics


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
