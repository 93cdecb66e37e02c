"""Labeled images whose label looks wrong.

A network learns its labels by heart, wrong ones too, so its own verdict is not enough. Each
image is also judged by the labels of its nearest neighbours, leaving itself out.
"""

from dataclasses import dataclass

import numpy as np

from jaxossl.evaluation.scored import Scored
from jaxossl.review.likeness import directions, evenly

NEIGHBOURS = 7
MAX_REFERENCES = 3000
BLOCK = 1000


@dataclass(frozen=True)
class Suspect:
    """Of the `neighbours` most like the image, `votes` are labeled `looks_like`."""

    row: int
    looks_like: str
    votes: int
    neighbours: int
    like_row: int  # the nearest of those


def suspects(labeled: Scored) -> list[Suspect]:
    """The most doubtful first."""
    assert labeled.images.labels is not None
    names, classes = np.unique(labeled.images.labels, return_inverse=True)
    # A bounded, even share of each class to compare with keeps the time linear.
    quota = max(NEIGHBOURS + 1, MAX_REFERENCES // len(names))
    members = [evenly(np.flatnonzero(classes == number), quota) for number in range(len(names))]
    references, counts = np.concatenate(members), np.array([len(rows) for rows in members])
    centre = labeled.features[references].mean(axis=0)
    points = directions(labeled.features[references], centre)
    predicted, width = labeled.label, min(NEIGHBOURS, len(references))

    found = []
    for start in range(0, len(classes), BLOCK):
        rows = np.arange(start, min(start + BLOCK, len(classes)))
        distance = -directions(labeled.features[rows], centre) @ points.T
        distance[rows[:, None] == references] = np.inf
        nearest = distance.argpartition(width - 1, axis=1)[:, :width]
        order = np.take_along_axis(distance, nearest, axis=1).argsort(axis=1)
        for row, near in zip(rows, references[np.take_along_axis(nearest, order, 1)], strict=True):
            near = near[: counts[classes[row]] - 1]  # a small class cannot fill more places
            votes = np.bincount(classes[near], minlength=len(names))
            best = votes.argmax()
            if len(near) < 2 or best == classes[row] or votes[best] <= len(near) / 2:
                continue
            if votes[classes[row]] == 0 or predicted[row] == names[best]:
                like = int(near[classes[near] == best][0])
                found.append(Suspect(int(row), str(names[best]), int(votes[best]), len(near), like))
    return sorted(found, key=lambda suspect: -suspect.votes / (suspect.neighbours + 1))
