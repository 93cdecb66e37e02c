"""Chooses the images that sieve screens, and runs the teacher on them."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Int

from jaxossl import augment
from jaxossl.methods.sieve.detector import Arrays
from jaxossl.training.rounds import Round, Rows, Task

MAX_LABELED = 4096  # in a scan, so that a round's time does not grow with the labels


@dataclass(frozen=True)
class Scan:
    """The teacher's outputs for three sets of images.

    Attributes:
        labels: The classes of the `labeled` images.
        rows: Where the `pool` images are in the image table. They are in random order.
    """

    labeled: Arrays
    held_out: Arrays
    pool: Arrays
    labels: Int[np.ndarray, " labeled"]
    rows: Rows


def scan_for_training(run: Round, unknown_head_is_trained: bool) -> Scan:
    """Scan one light view of each image. An untrained unknown head is noise, so it reads as 0."""
    light, _ = run.task.light_and_heavy

    def teacher(rows: Rows) -> Arrays:
        outputs = run.scan(rows, light)
        return {**outputs, "unknown": float(unknown_head_is_trained) * outputs["unknown"]}

    return _scan(run, teacher)


def scan_as_predicted(run: Round) -> Scan:
    """Scan as the finished model predicts, so that a cutoff fitted here holds there."""
    views = (augment.plain, _flipped) if run.task.predicts_with_flip else (augment.plain,)

    def teacher(rows: Rows) -> Arrays:
        outputs = [run.scan(rows, view, exact=True) for view in views]
        return jax.tree.map(lambda *by_view: np.mean(by_view, axis=0), *outputs)

    return _scan(run, teacher)


def without_held_out(task: Task, rows: Rows) -> Rows:
    """`rows` less the held-out images and their copies. If none is left, the labeled rows."""
    rest = np.setdiff1d(rows, np.union1d(task.held_out, task.held_out_copies))
    return rest if len(rest) else task.labeled


def _scan(run: Round, teacher: Callable[[Rows], Arrays]) -> Scan:
    task = run.task
    pool = np.union1d(without_held_out(task, run.sample), task.declared_unknown)
    pool = run.rng.permutation(pool)
    labels, per_class = task.labels[task.labeled], max(8, MAX_LABELED // task.classes)
    labeled = np.concatenate(
        [run.rng.permutation(task.labeled[labels == k])[:per_class] for k in range(task.classes)]
    )
    # One pass for all three sets, as each pass pads its last batch.
    outputs = teacher(np.concatenate([labeled, task.held_out, pool]))

    def part(start: int, stop: int | None) -> Arrays:
        return {name: values[start:stop] for name, values in outputs.items()}

    pool_start = len(labeled) + len(task.held_out)
    return Scan(
        labeled=part(0, len(labeled)),
        held_out=part(len(labeled), pool_start),
        pool=part(pool_start, None),
        labels=task.labels[labeled],
        rows=pool,
    )


def _flipped(key: jax.Array, images: jax.Array, *, mirror: bool) -> jax.Array:
    return images[:, :, ::-1]
