"""Which pool images to label next. They are ranked when a run ends, while features are at hand."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from jaxossl.evaluation.scored import Scored
from jaxossl.review.candidates import Candidates
from jaxossl.review.likeness import directions, varied
from jaxossl.review.stored import MAX_SUGGESTIONS

Picks = Iterator[tuple[int, str]]  # a row of the pool, and the reason for it


def rank(pool: Scored, candidates: Candidates) -> list[dict[str, str]]:
    """Unknown and doubtful images alternate, so that the top of the list has some of each."""
    groups = [
        _examples(pool, group.rows, candidates.centre, f"unknown group {number}")
        for number, group in enumerate(candidates.groups, start=1)
    ]
    picks = _interleaved([_interleaved(groups), _doubtful(pool, candidates)])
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


def _interleaved(lists: Iterable[Picks]) -> Picks:
    return (pick for round_ in itertools.zip_longest(*lists) for pick in round_ if pick)
