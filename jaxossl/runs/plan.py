"""Fills in what a config leaves open, from the data and the hardware."""

import dataclasses
import functools
import logging
import math
import time
from dataclasses import replace

import numpy as np

from jaxossl import memory, runtime
from jaxossl.augment import symmetry
from jaxossl.data import ImageFormat, ImageSet, Split
from jaxossl.data.source import concatenate
from jaxossl.errors import InputError
from jaxossl.methods import Method, Stage, Task, optimizers
from jaxossl.models.backbones import is_pretrained
from jaxossl.models.pretrained import DEFAULT_BACKBONE
from jaxossl.runs.config import Config
from jaxossl.training import schedule
from jaxossl.training.rehearsal import Rehearsal

log = logging.getLogger("jaxossl")
EMBEDDINGS = "embeddings"
FROZEN_METHODS = ("sieve", "supervised")
PHOTO_SIDE = 96  # larger images are photos
SMALLEST_SIDE, LARGEST_SIDE = 8, 1024
CPU_BATCH = 256  # images a step; for one budget of images, more and smaller steps learn more
FINE_TUNING_BATCH = 128.0  # at 224 pixels, more would not fit a modest GPU
SMALLEST_STREAM = 2
FEWEST_IMAGES = 70_000
GPU_STEPS = 10_000
EPOCHS = 150  # more passes than this over a small data set gain nothing


def choose_network(config: Config, split: Split) -> Config:
    """Settle `backbone`, `frozen` and, unless the backbone has its own, `image_size`."""
    can_freeze = config.method in FROZEN_METHODS
    if split.labeled.embedding_width is not None:
        if not can_freeze or config.backbone not in (None, EMBEDDINGS) or config.frozen is False:
            raise InputError(
                "Embeddings need no backbone, and suit only the methods sieve and supervised. "
                "Leave out --backbone and --method, or give images."
            )
        return replace(config, backbone=EMBEDDINGS, frozen=True)

    size = config.image_size or (config.protocol.image_size if config.protocol else None)
    if size and not SMALLEST_SIDE <= size <= LARGEST_SIDE:
        raise InputError(f"image_size is {size}. Give {SMALLEST_SIDE} to {LARGEST_SIDE}.")
    seen = size or native_format(split).size
    backbone, frozen = config.backbone, config.frozen
    if backbone is None and (frozen or (seen > PHOTO_SIDE and can_freeze)):
        backbone, frozen = DEFAULT_BACKBONE, frozen is not False
    backbone = backbone or ("small" if runtime.on_cpu() or seen <= 16 else "wrn-28-2")
    if not is_pretrained(backbone):
        size = size or int(np.clip(seen, SMALLEST_SIDE, 64 if runtime.on_cpu() else PHOTO_SIDE))
    elif frozen is None:
        asks_to_train = config.steps or config.images
        frozen = can_freeze and runtime.on_cpu() and not asks_to_train
    if frozen and not (can_freeze and is_pretrained(backbone)):
        raise InputError(
            f"frozen=true needs a pretrained backbone and the method sieve or supervised, not "
            f"{backbone} and {config.method}. Change them, or leave out frozen."
        )
    return replace(config, backbone=backbone, frozen=bool(frozen), image_size=size)


def native_format(split: Split) -> ImageFormat:
    """The labeled images' size, in colour if they or the pool's are."""
    labeled = split.labeled.native_format()
    both = concatenate([split.labeled, split.pool]).native_format()
    return replace(labeled, channels=max(labeled.channels, both.channels))


def choose_symmetry(
    config: Config, labeled: ImageSet, labels: np.ndarray, pool: ImageSet
) -> Config:
    def sample(count: int) -> slice:
        return slice(None, None, max(1, math.ceil(count / symmetry.SAMPLE)))

    few = sample(len(labeled))
    images = np.concatenate([labeled.images[few], pool.images[sample(len(pool))]])
    evidence, mirror = (images, labeled.images[few], labels[few]), config.mirror
    mirror = symmetry.may_mirror(*evidence) if mirror is None else mirror
    return replace(config, mirror=mirror, turns=config.turns or symmetry.use_of_turns(*evidence))


def choose_batches(config: Config, method: Method, task: Task) -> tuple[Config, Rehearsal]:
    """Settle `optimizer` and `batch_scale`. The rehearsal holds the stages that they give."""
    optimizer = config.optimizer or ("fine-tune" if task.pretrained else "method")
    config, size = (
        replace(config, optimizer=optimizer),
        schedule.images_per_step(method.stages(task)),
    )
    if config.batch_scale is not None:
        return config, Rehearsal(task, planned_stages(config, method, task))
    if task.pretrained:
        target = FINE_TUNING_BATCH / 2 if runtime.on_cpu() else FINE_TUNING_BATCH
    else:
        target = CPU_BATCH if runtime.on_cpu() and config.steps != "paper" else size
    scale = 0.5 ** max(0, round(math.log2(size / target)))

    @functools.cache
    def halved(times: int) -> tuple[Config, Rehearsal]:
        return choose_batches(replace(config, batch_scale=scale / 2**times), method, task)

    largest = max(stream.size for stage in halved(0)[1].stages for stream in stage.streams)
    times = memory.halvings(lambda times: halved(times)[1].programs(), largest // SMALLEST_STREAM)
    if times:
        log.info(f"The batches are divided by {2**times}, to fit the device's memory.")
    return halved(times)


def choose_steps(config: Config, method: Method, rehearsal: Rehearsal, began: float) -> Config:
    """Settle `steps`. `began` is when `minutes` started to count."""
    task, stages = rehearsal.task, rehearsal.stages
    per_step = schedule.images_per_step(stages)

    if isinstance(config.steps, int):
        steps = config.steps
    elif config.minutes is not None:
        seconds = 60 * config.minutes - (time.monotonic() - began)
        steps = rehearsal.steps_within(seconds / 2 if config.compare else seconds)
    elif config.images is not None:
        steps = schedule.steps_for_images(stages, config.images)
    elif config.steps == "paper" or (config.protocol and not runtime.on_cpu()):
        steps = method.protocol_steps(task, in_full=config.steps == "paper")
    else:
        images = method.cpu_images(task) if runtime.on_cpu() else GPU_STEPS * per_step
        images = min(images, max(EPOCHS * task.size, FEWEST_IMAGES))
        if task.pretrained:
            images /= 50 if runtime.on_cpu() else 10
        steps = max(sum(stage.floor for stage in stages), int(round(images / per_step, -1)))
    schedule.stage_steps(stages, steps)
    return replace(config, steps=steps)


def planned_stages(config: Config, method: Method, task: Task) -> list[Stage]:
    """The method's stages, with the run's batch scale and choice of optimiser."""
    scale = config.batch_scale or 1.0
    replacements = {
        "muon": optimizers.muon(),
        "sgd": optimizers.sgd(),
        "fine-tune": optimizers.fine_tuning(config.fine_tune_rate),
    }

    def planned(stage: Stage) -> Stage:
        streams = tuple(
            replace(s, size=max(SMALLEST_STREAM, round(s.size * scale))) for s in stage.streams
        )
        optimizer = replacements.get(config.optimizer or "method", stage.optimizer)
        if config.optimizer == "fine-tune" and stage.backbone is not None:
            optimizer = stage.optimizer  # this stage's own backbone is not pretrained
        return replace(stage, streams=streams, optimizer=optimizer)

    return [planned(stage) for stage in method.stages(task)]


def chosen_keys(asked: Config, plan: Config) -> list[str]:
    names = (field.name for field in dataclasses.fields(Config))
    return [name for name in names if getattr(asked, name) != getattr(plan, name)]
