"""Label Studio's exports: JSON, JSON-MIN, CSV and TSV. All but JSON have a row an answer."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxossl.data.tables import column_key
from jaxossl.errors import InputError, some

log = logging.getLogger("jaxossl")
MARK = "annotationid"  # a column of every export, as `column_key` spells it
_BOOKKEEPING = (MARK, "annotator", "id", "createdat", "updatedat", "leadtime", "agreement")


def is_export(columns: Iterable[Any]) -> bool:
    return MARK in (column_key(str(name)) for name in columns)


def answer_columns(columns: Iterable[str], usual: list[str], images: list[str]) -> list[str]:
    """Those that may hold the answers. A `label` beside `choice` came in with the tasks' data."""
    rest = [name for name in columns if column_key(name) not in _BOOKKEEPING and name not in images]
    return [name for name in usual if column_key(name) == "choice"] or usual or rest


def rows_of_tasks(
    tasks: list[dict[str, Any]], image_keys: Sequence[str], path: Path
) -> list[dict[str, Any]]:
    """A full export as JSON-MIN has it. A model's `predictions` are not labels."""
    rows = []
    for task in tasks:
        data = task["data"]
        images = {key: data[key] for key in data if column_key(key) in image_keys}
        if not images and len(data) == 1:
            images = {"image": next(iter(data.values()))}
        try:
            given = [x for x in task.get("annotations") or () if not x.get("was_cancelled")]
            given = [x for x in given if x.get("ground_truth")] or given
            rows += [images | _choices(x) | {MARK: x.get("id")} for x in given or [{}]]
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"Task {task.get('id')} in {path} is not as Label Studio writes it ({error!r}). "
                "Export it again, as JSON."
            ) from error
    return rows


def _choices(annotation: dict[str, Any]) -> dict[str, Any]:
    results = annotation.get("result") or ()
    return {x["from_name"]: x["value"]["choices"] for x in results if x["type"] == "choices"}


def agreed(images: Sequence[str], labels: np.ndarray, where: str | Path) -> np.ndarray:
    """For each row, the label that most annotators gave its image. A tie leaves it unlabeled."""
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for image, label in zip(images, labels.tolist(), strict=True):
        votes[image].update([label] if label else [])
    winners, ties = {}, []
    for image, counts in votes.items():
        match counts.most_common(2):
            case [(first, most), (second, fewer)] if most == fewer:
                ties.append(f"{image} ({first!r} or {second!r})")
            case [(first, _), *_]:
                winners[image] = first
    if ties:
        log.warning(f"The annotators of {where} are split on {some(ties, 3)}: left unlabeled.")
    return np.array([winners.get(image, "") for image in images], str)
