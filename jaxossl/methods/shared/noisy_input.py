"""The input of Oliver et al.'s benchmark (2018), which UASD and DS3L take over."""

import math
from functools import partial

import flax.linen as nn

from jaxossl import augment
from jaxossl.models.whitening import MOST_VALUES, NoisyStandardise, Whiten
from jaxossl.training.rounds import Task

small_shift = partial(augment.weak, shift=1 / 16)


def noisy_scaling(task: Task, noise: float) -> nn.Module:
    """Small colour images are whitened, unless a pretrained backbone expects its own scaling."""
    small_colour = task.image_shape[-1] == 3 and math.prod(task.image_shape) <= MOST_VALUES
    return Whiten(noise) if small_colour and task.pretrained is None else NoisyStandardise(noise)
