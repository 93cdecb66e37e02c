"""A run's images as the trainer's task: the symmetries they allow, and the labels held out."""

import math
from dataclasses import replace

import numpy as np

from jaxossl.augment import symmetry
from jaxossl.runs.config import Config
from jaxossl.runs.inputs import Inputs
from jaxossl.training.rounds import Task
from jaxossl.training.table import image_table


def task_of(config: Config, inputs: Inputs) -> Task:
    """The task with every label."""
    assert inputs.module is not None
    pretrained, weights = inputs.pretrained, None
    if pretrained is not None:
        scaling = {"mean": pretrained.mean, "std": pretrained.std}
        weights = {**pretrained.variables, "constants": scaling}
    flips, rotations = _symmetries(config, inputs)
    return Task(
        take=image_table(inputs.labeled.images, inputs.pool.images),
        labels=np.concatenate([inputs.labels, np.full(len(inputs.pool), -1)]),
        classes=len(inputs.split.classes),
        backbone=inputs.module,
        declared_unknown=len(inputs.labeled) + np.flatnonzero(inputs.declared_unknown),
        mirror=flips,
        one_view=config.protocol is not None,
        turns=rotations,
        pretrained=weights,
        seed=config.seed,
    )


def _symmetries(config: Config, inputs: Inputs) -> tuple[bool, symmetry.Turns]:
    """The settings `mirror` and `turns`. Where they are open, a sample of the images decides."""

    def sample(count: int) -> slice:
        return slice(None, None, max(1, math.ceil(count / symmetry.SAMPLE)))

    labeled, pool, few = inputs.labeled.images, inputs.pool.images, sample(len(inputs.labeled))
    images = np.concatenate([labeled[few], pool[sample(len(pool))]])
    evidence = images, labeled[few], inputs.labels[few]
    flips = symmetry.may_mirror(*evidence) if config.mirror is None else config.mirror
    return bool(flips), config.turns or symmetry.use_of_turns(*evidence)


def hold_out(task: Task, counts: np.ndarray, inputs: Inputs) -> Task:
    """Hide `counts[k]` random labeled images of each class k in the pool."""
    rng = np.random.default_rng(task.seed)
    drawn = [rng.permutation(np.flatnonzero(task.labels == k))[:n] for k, n in enumerate(counts)]
    rows = np.sort(np.concatenate(drawn))
    labels = task.labels.copy()
    labels[rows] = -1
    # An image that was labeled from the pool is usually still in it. Training on that copy would
    # spoil the held-out image as a stand-in for test images.
    hidden = {image.tobytes() for image in inputs.labeled.images[rows]}
    pool = np.asarray(inputs.pool.images) if hidden else ()
    copies = len(inputs.labeled) + np.flatnonzero([image.tobytes() in hidden for image in pool])
    return replace(
        task,
        labels=labels,
        held_out=rows,
        held_out_labels=task.labels[rows],
        held_out_copies=copies,
    )
