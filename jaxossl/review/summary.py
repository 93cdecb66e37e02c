"""A few aligned lines of plain text, with which a command ends."""

from collections.abc import Mapping
from typing import Any

Rows = list[tuple[str, float | None, str]]  # name, fraction, remark


def summary(metrics: Mapping[str, Any]) -> str:
    """Of a run, from the contents of its metrics.json."""
    test, pool, held_out = metrics["test"], metrics["pool"], metrics["held_out"]
    alone = metrics["labels_only"]
    rows: Rows = []
    remark = f"on {held_out['count']:,} labels"
    if alone and alone["on"] != "test images":
        remark += f"; the pool adds {100 * (alone['with_pool'] - alone['accuracy']):+.1f} points"
    rows.append(("Held-out accuracy", held_out["accuracy"], remark))
    if test["images"]:
        rows += _test_rows(test, alone if alone and alone["on"] == "test images" else {})
    if pool["unknown_share"] is not None:
        remark = f"95% interval {span(pool['unknown_share_interval'])}"
        rows.append(("Pool unknown", pool["unknown_share"], remark))
    remark = f"of {pool['images']:,} images; cutoff from {metrics['cutoff']['source']}"
    rows.append(("Pool flagged as unknown", pool["flagged"], remark))
    rows.append(("Pool AUROC", pool["auroc"], ""))
    return _aligned(rows)


def evaluation_summary(test: Mapping[str, Any]) -> str:
    """Of a test set, from what `measure` returns."""
    return _aligned(
        [
            *_test_rows(test, {}),
            ("FPR95", test["fpr95"], "unknown images let in when 95% of known ones are"),
            ("Open-set accuracy", test["open_accuracy"], "mean recall, unknown as one more class"),
        ]
    )


def percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{fraction:.1%}"


def span(interval: list[float] | None) -> str:
    return " to ".join(map(percent, interval or ()))


def _test_rows(test: Mapping[str, Any], alone: Mapping[str, Any]) -> Rows:
    def beside(key: str) -> str:
        return "" if alone.get(key) is None else f"labels alone {percent(alone[key])}; "

    interval = f"95% interval {span(test['known_rejected_interval'])}"
    known, unknown = test["known_images"], test["unknown_images"]
    return [
        ("Test accuracy", test["accuracy"], f"{beside('accuracy')}on {known:,} known images"),
        ("Test AUROC", test["auroc"], f"{beside('auroc')}known against unknown"),
        ("Outlier AUROC", test.get("outlier_auroc"), "mean over the sources of test outliers"),
        ("Known images rejected", test["known_rejected"], interval),
        ("Unknown images rejected", test["unknown_rejected"], f"of {unknown:,}"),
    ]


def _aligned(rows: Rows) -> str:
    rows = [row for row in rows if row[1] is not None]
    width = max((len(name) for name, _, _ in rows), default=0)
    lines = [f"{name:<{width}}  {percent(value):>6}  {remark}" for name, value, remark in rows]
    return "\n".join(map(str.rstrip, lines)) or "Nothing was measured: no pool, and no test images."
