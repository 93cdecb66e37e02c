"""Chooses the labels that a network does not train on, so that they stand in for new images."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Int

from jaxossl.calibration import other_source
from jaxossl.calibration.near_copies import OF_PIXELS, copy_groups, first_of_each, unlike_labels
from jaxossl.review.copies import mean_colours
from jaxossl.review.likeness import evenly
from jaxossl.runs.inputs import Inputs
from jaxossl.training.rounds import Task
from jaxossl.vectors import unit

SIDE, POOL_SAMPLE = 12, 2000  # images are compared by their mean colours on a grid of this side


@dataclass(frozen=True)
class Kinship:
    """What the pixels tell of the labeled images.

    Attributes:
        groups: Near-copies share a group.
        like_pool: The labels that may stand in for the pool's known images.
        pool_size: Of a sample of the pool, less blanks and copies of labels or of each other.
        notes: Sentences for the user.
    """

    groups: Int[np.ndarray, " labeled"]
    like_pool: Bool[np.ndarray, " labeled"]
    pool_size: int
    notes: tuple[str, ...] = ()


def find_kinship(inputs: Inputs, mirror: bool, on_protocol: bool) -> Kinship:
    labels = inputs.labels
    # A protocol draws labels and pool at random from one data set. A run that an older version
    # began, and which therefore reads pixels the old way, must hold out what it did then.
    if on_protocol or not (inputs.format and inputs.format.adaptive):
        return Kinship(np.arange(len(labels)), np.ones(len(labels), bool), len(inputs.pool))
    sample = evenly(np.arange(len(inputs.pool)), POOL_SAMPLE)
    labeled = mean_colours(inputs.labeled.images, np.arange(len(labels)), SIDE, mirror)
    pool = mean_colours(inputs.pool.images, sample, SIDE, mirror) if len(sample) else labeled[:0]
    pool = np.random.default_rng(0).permutation(pool)

    # Copies are told by their pattern, whatever their brightness and contrast.
    patterns, pool_patterns = (unit(x - x.mean(axis=1, keepdims=True)) for x in (labeled, pool))
    distinct = unlike_labels(pool_patterns, patterns, labels)
    groups = copy_groups(patterns, labels, pool_patterns[distinct], OF_PIXELS)

    # A long constant coordinate makes 1 − cosine grow as the squared distance between the colours.
    centre = labeled.mean(axis=0)
    length = 3 * np.sqrt(((np.concatenate([labeled, pool]) - centre) ** 2).sum(axis=1).mean()) + 1
    labeled, pool = (
        unit(np.pad(colours - centre, [(0, 0), (0, 1)], constant_values=length))
        for colours in (labeled, pool[distinct])
    )
    sources = other_source.compare_sources(labeled, labels, groups, pool)
    return Kinship(groups, sources.like_pool, len(distinct), sources.notes)


def hold_out(
    task: Task, inputs: Inputs, kinship: Kinship, how_many: Callable[[np.ndarray], np.ndarray]
) -> Task:
    """Hide random labeled images in the pool, each with its copies.

    Args:
        task: With every label.
        how_many: Gives the number to hide of each class, from the number that it has.
    """
    groups, labels, rng = kinship.groups, inputs.labels, np.random.default_rng(task.seed)
    first = first_of_each(groups)
    distinct = np.bincount(labels[first])
    # A few chance look-alikes do not lower the number.
    counts = how_many(distinct if distinct.sum() < 0.8 * len(labels) else np.bincount(labels))
    drawn = []
    for k, count in enumerate(np.minimum(counts, distinct - 1)):
        rows = rng.permutation(np.flatnonzero(labels == k))
        rows = rows[(first & kinship.like_pool)[rows]]
        drawn.append(rows[: min(count, max(1, len(rows) - 1))])
    rows = np.sort(np.concatenate(drawn))
    hidden = np.flatnonzero(np.isin(groups, groups[rows]))
    visible = task.labels.copy()
    visible[hidden] = -1

    # An image that was labeled from the pool is usually still in it. Training on that copy would
    # spoil the held-out image as a stand-in for test images.
    pixels = {image.tobytes() for image in inputs.labeled.images[hidden]}
    pool = np.asarray(inputs.pool.images) if pixels else ()
    in_pool = len(labels) + np.flatnonzero([image.tobytes() in pixels for image in pool])
    return replace(
        task,
        labels=visible,
        held_out=rows,
        held_out_labels=labels[rows],
        held_out_copies=np.r_[np.setdiff1d(hidden, rows), in_pool],
        hidden_copies=len(hidden) - len(rows),
    )
