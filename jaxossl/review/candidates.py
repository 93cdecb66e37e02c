"""The pool images most worth a look: groups of unknown ones, and doubtful known ones."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxossl.evaluation.scored import Findings, Scored
from jaxossl.review import likeness
from jaxossl.review.copies import repeats

MAX_CANDIDATES = 2000  # of each kind, however large the pool


@dataclass(frozen=True)
class Group:
    """Flagged pool images that look alike.

    Attributes:
        size: How many there are, estimated where the pool flags more than `MAX_CANDIDATES`.
        rows: Some of them, the most unknown first.
    """

    size: int
    rows: Int[np.ndarray, " members"]


@dataclass(frozen=True)
class Candidates:
    """No image here is labeled, declared unknown, or a copy of such an image or of another here.

    Attributes:
        groups: The largest first.
        doubtful: Images taken for known, the closest call between two classes first.
        centre: The labeled images' mean features, from which likeness is judged.
    """

    groups: list[Group]
    doubtful: Int[np.ndarray, " doubtful"]
    centre: Float[np.ndarray, " width"]


def find_candidates(findings: Findings) -> Candidates:
    pool, labeled, declared = findings.pool, findings.labeled, findings.declared_unknown
    flagged = np.flatnonzero(pool.is_unknown & ~declared)
    unknown = likeness.evenly(most_unknown_first(pool, flagged), MAX_CANDIDATES)
    kept = np.flatnonzero(~pool.is_unknown & ~declared)
    doubtful = kept[_margins(pool.logits)[kept].argsort(kind="stable")[:MAX_CANDIDATES]]

    seen = [
        (labeled.images.images, np.arange(len(labeled.images))),
        (pool.images.images, np.flatnonzero(declared)),
    ]
    fresh = ~repeats((pool.images.images, np.concatenate([unknown, doubtful])), seen)
    centre = labeled.features.mean(axis=0)
    groups = [
        Group(round(len(members) * len(flagged) / len(unknown)), unknown[members[fresh[members]]])
        for members in likeness.group(likeness.directions(pool.features[unknown], centre))
        if fresh[members].any()
    ]
    return Candidates(groups, doubtful[fresh[len(unknown) :]], centre)


def most_unknown_first(scored: Scored, rows: np.ndarray) -> np.ndarray:
    return rows[np.argsort(-scored.unknown_score[rows], kind="stable")]


def _margins(logits: Float[np.ndarray, "images classes"]) -> Float[np.ndarray, " images"]:
    """How far the best class is ahead of the second."""
    blocks = np.array_split(logits, 1 + len(logits) // 10_000)
    return np.concatenate([np.ptp(np.sort(block, axis=1)[:, -2:], axis=1) for block in blocks])
