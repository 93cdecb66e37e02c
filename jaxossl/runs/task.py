"""A run's images as the trainer's task, with the symmetries that they allow."""

import math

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
