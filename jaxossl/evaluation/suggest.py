"""Which pool images to label next. They are ranked when a run ends, while features are at hand."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxossl.errors import InputError
from jaxossl.evaluation.candidates import Candidates
from jaxossl.evaluation.likeness import directions, varied
from jaxossl.evaluation.scored import Scored
from jaxossl.evaluation.stored import SUGGESTIONS, read_json

logger = logging.getLogger("jaxossl")
MAX_SUGGESTIONS = 2000
Picks = Iterator[tuple[int, str]]  # a row of the pool, and the reason for it


def suggest(folder: Path, count: int, relative_to: Path) -> dict[str, list[str]]:
    """Columns for a CSV in the folder `relative_to`. With labels filled in, it is labeled data."""
    if not 1 <= count <= MAX_SUGGESTIONS:
        raise InputError(f"count is {count}. Give a number from 1 to {MAX_SUGGESTIONS:,}.")
    picks = read_json(folder / SUGGESTIONS)[:count]
    if len(picks) < count:
        logger.warning(f"The pool has only {len(picks):,} distinct images left to label.")
    if gone := [pick["file"] for pick in picks if pick["file"] and not Path(pick["file"]).exists()]:
        logger.warning(
            f"{len(gone):,} of these images are no longer where the run read them, such as "
            f"{gone[0]}. Put them back, or correct their paths in the CSV."
        )
    return {
        "path": [_path(pick["file"], relative_to) or pick["path"] for pick in picks],
        "label": [""] * len(picks),
        "guess": [pick["guess"] for pick in picks],
        "reason": [pick["reason"] for pick in picks],
    }


def _path(file: str, relative_to: Path) -> str:
    folder = relative_to.resolve()
    # From a folder reached through a link, programs disagree on where ".." leads.
    linked = str(folder) != os.path.abspath(relative_to)  # noqa: PTH100 (keeps links)
    return file if linked or not file else os.path.relpath(file, folder)


def rank(pool: Scored, candidates: Candidates) -> list[dict[str, str]]:
    """Unknown and doubtful images in turn, so that any count from the top has some of each."""
    groups = [
        _examples(pool, group.rows, candidates.centre, f"unknown group {number}")
        for number, group in enumerate(candidates.groups, start=1)
    ]
    picks = _in_turn([_in_turn(groups), _doubtful(pool, candidates)])
    return [
        {
            "path": pool.images.paths[row],
            "file": pool.images.files[row] if pool.images.files else "",
            "guess": pool.classes[pool.logits[row].argmax()],
            "reason": reason,
        }
        for row, reason in itertools.islice(picks, MAX_SUGGESTIONS)
    ]


def _examples(pool: Scored, rows: np.ndarray, centre: np.ndarray, reason: str) -> Picks:
    """The group's most typical image, then other typical ones unlike those before."""
    points = directions(pool.features[rows], centre)
    order = np.argsort(-points @ points.mean(axis=0), kind="stable")
    for at in varied(points[order], _falling(len(rows))):
        yield rows[order[at]], reason


def _doubtful(pool: Scored, candidates: Candidates) -> Picks:
    rows = candidates.doubtful
    for at in varied(directions(pool.features[rows], candidates.centre), _falling(len(rows))):
        best_two = np.argsort(-pool.logits[rows[at]], kind="stable")[:2]
        yield rows[at], "doubtful: " + " or ".join(pool.classes[number] for number in best_two)


def _falling(count: int) -> np.ndarray:
    """Priority by rank alone, since each method's logits have a scale of their own."""
    return 1 / np.sqrt(np.arange(count) + 10)


def _in_turn(lists: Iterable[Picks]) -> Picks:
    return (pick for turn in itertools.zip_longest(*lists) for pick in turn if pick)
