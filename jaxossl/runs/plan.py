"""The plan of a run: its request, and every choice that the request left open. It never changes."""

import functools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.stages import Lowered

from jaxossl import memory, runtime
from jaxossl.augment.views import shared_view
from jaxossl.calibration.evidence import FEWEST_POOL
from jaxossl.methods import Method, Stage, Stream, Task, optimizers
from jaxossl.models.network import training_arithmetic
from jaxossl.models.portable import check_storable
from jaxossl.runs.config import LENGTHS, Config
from jaxossl.runs.holding_out import find_kinship, hold_out
from jaxossl.runs.inputs import Inputs
from jaxossl.runs.task import task_of
from jaxossl.training import schedule
from jaxossl.training.rehearsal import Rehearsal
from jaxossl.training.step import Chunk
from jaxossl.training.weights import network_of

log = logging.getLogger("jaxossl")
TRAINING_KEYS = (*LENGTHS, "batch_scale", "recipe", "optimizer", "mirror", "turns")
CPU_BATCH = 256  # images a step; for one budget of images, more and smaller steps learn more
FINE_TUNING_BATCH = 128.0  # at 224 pixels, more would not fit a modest GPU
SMALLEST_STREAM = 2
FEWEST_IMAGES = 70_000
GPU_STEPS = 10_000
EPOCHS = 150  # more passes than this over a small data set gain nothing


@dataclass(frozen=True)
class Batches:
    """The settings `optimizer` and `batch_scale`, which adapt a method's stages to the run."""

    optimizer: str
    batch_scale: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Training:
    """How a network is trained.

    Attributes:
        task: Its held-out labels are hidden. `every_label` is the same task with none hidden.
        twin: With neither a pool nor held-out labels, nothing shows how new images score. So a
            second network is trained on this task, which hides a fifth of the labels.
        notes: Sentences for the user.
        chunks: The stages' compiled steps. Training reuses what planning has compiled.
        arithmetic: The name of the dtype in which the backbone trains.
    """

    task: Task
    every_label: Task
    twin: Task | None
    notes: tuple[str, ...]
    batches: Batches
    stages: Sequence[Stage]
    chunks: Sequence[Chunk]
    steps: int
    arithmetic: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    """All that a run will do. `training` is None for a run on fixed features."""

    config: Config
    method: Method
    inputs: Inputs
    training: Training | None

    def choices(self) -> dict[str, Any]:
        """The values that the run uses for the keys that a config may leave open."""
        backbone, format, training = self.inputs.backbone, self.inputs.format, self.training
        size = format.size if format else backbone.image_size
        choices = {"backbone": backbone.name, "frozen": backbone.frozen, "image_size": size}
        if training is None:
            return choices
        symmetries = {"mirror": training.task.mirror, "turns": training.task.turns}
        return {**choices, "steps": training.steps, **vars(training.batches), **symmetries}

    def describe(self) -> str:
        method, backbone, training = self.config.method, self.inputs.backbone.name, self.training
        if training is None:
            return f"Fitting {method} to fixed features, backbone {backbone}."
        task, scale = training.task, training.batches.batch_scale
        side, scaled = task.image_shape[0], "" if scale == 1 else f", batches × {scale:g}"
        return (
            f"Training {method} on {runtime.describe_devices()} in {training.arithmetic}: "
            f"backbone {backbone}, {side}×{side} pixels, {training.steps:,} steps{scaled}, "
            f"{'with' if task.mirror else 'no'} flips, {len(task.held_out)} labels held out."
        )


def make_plan(config: Config, inputs: Inputs, began: float) -> Plan:
    """A bad request fails here, before anything is written. `minutes` count from `began`."""
    method, training = config.build_method(), None
    if inputs.backbone.frozen:
        _warn_of_unused_settings(config, inputs)
    else:
        training = _plan_training(config, method, inputs, began)
    return Plan(config=config, method=method, inputs=inputs, training=training)


def _warn_of_unused_settings(config: Config, inputs: Inputs) -> None:
    given = [key for key in TRAINING_KEYS if getattr(config, key) is not None]
    if given := given + list(config.settings):
        remedy = " To fine-tune instead, give --set frozen=false." if inputs.pretrained else ""
        log.warning(
            f"Ignoring {', '.join(given)}: no network is trained on fixed features.{remedy}"
        )


def _plan_training(config: Config, method: Method, inputs: Inputs, began: float) -> Training:
    every_label = task_of(config, inputs)
    on_protocol = config.protocol is not None
    kinship = find_kinship(inputs, every_label.mirror, on_protocol)
    task = hold_out(every_label, inputs, kinship, lambda n: method.hold_out(n, on_protocol))
    twin = None
    if not (on_protocol or len(task.held_out)) and kinship.pool_size < FEWEST_POOL:
        twin = hold_out(every_label, inputs, kinship, lambda n: -(-n // 5))
        twin = twin if len(twin.held_out) else None
    network = network_of(method.stages(task)[-1], task)
    check_storable(network, task.image_shape)
    batches, rehearsal = choose_batches(config, method, task)
    return Training(
        task=task,
        every_label=every_label,
        twin=twin,
        notes=kinship.notes,
        batches=batches,
        stages=rehearsal.stages,
        chunks=rehearsal.chunks,
        steps=choose_steps(config, method, rehearsal, began, 1 + config.compare + bool(twin)),
        arithmetic=training_arithmetic(network),
    )


def choose_batches(config: Config, method: Method, task: Task) -> tuple[Batches, Rehearsal]:
    """Batches that suit the device and fit its memory, and a rehearsal of the stages they give."""
    optimizer = config.choose_optimizer(pretrained=bool(task.pretrained))
    if config.batch_scale is not None:
        batches = Batches(optimizer, config.batch_scale)
        return batches, Rehearsal(task, planned_stages(config, method, task, batches))
    size = schedule.images_per_step(method.stages(task))
    if task.pretrained:
        target = FINE_TUNING_BATCH / 2 if runtime.on_cpu() else FINE_TUNING_BATCH
    else:
        target = CPU_BATCH if runtime.on_cpu() and config.steps != "paper" else size
    scale = 0.5 ** max(0, round(math.log2(size / target)))
    return fit_batches(config, method, task, Batches(optimizer, scale))


def fit_batches(
    config: Config, method: Method, task: Task, wanted: Batches
) -> tuple[Batches, Rehearsal]:
    """The `wanted` batches, halved until every stage fits the device's memory."""

    @functools.cache
    def halved(times: int) -> tuple[Batches, Rehearsal]:
        batches = replace(wanted, batch_scale=wanted.batch_scale / 2**times)
        return batches, Rehearsal(task, planned_stages(config, method, task, batches))

    def programs(times: int) -> Iterator[Lowered]:
        return halved(times)[1].programs()

    largest = max(stream.size for stage in halved(0)[1].stages for stream in stage.streams)
    if times := memory.halvings(programs, largest // SMALLEST_STREAM, together=True):
        if memory.excess(programs(times), together=True) > 1:
            raise memory.exhausted(
                "Even the smallest batches leave no room to spare. Choose a smaller --backbone or "
                "--image-size, or try a batch_scale of your own, which is not checked."
            )
        log.info(f"The batches are divided by {2**times}, to fit the device's memory.")
    return halved(times)


def choose_steps(
    config: Config, method: Method, rehearsal: Rehearsal, began: float, networks: int = 1
) -> int:
    """The steps of the whole run. `minutes` count from `began`, and cover so many `networks`."""
    task, stages = rehearsal.task, rehearsal.stages
    per_step = schedule.images_per_step(stages)

    if isinstance(config.steps, int):
        steps = config.steps
    elif config.minutes is not None:
        seconds = 60 * config.minutes - (time.monotonic() - began)
        steps = rehearsal.steps_within(seconds / networks)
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
    schedule.stage_steps(stages, steps)  # refuses too few steps for the stages
    return steps


def planned_stages(config: Config, method: Method, task: Task, batches: Batches) -> list[Stage]:
    """The method's stages, with the run's batch scale, views and choice of optimiser."""
    scale = batches.batch_scale
    replacements = {
        "muon": optimizers.muon(),
        "sgd": optimizers.sgd(),
        "fine-tune": optimizers.fine_tuning(config.fine_tune_rate),
    }

    def planned_stream(stream: Stream) -> Stream:
        views = stream.views
        if config.recipe == "shared":
            views = {name: shared_view(views[name], task.mirror, task.turns) for name in views}
        return replace(stream, size=max(SMALLEST_STREAM, round(stream.size * scale)), views=views)

    def planned(stage: Stage) -> Stage:
        streams = tuple(map(planned_stream, stage.streams))
        optimizer = replacements.get(batches.optimizer, stage.optimizer)
        if batches.optimizer == "fine-tune" and stage.backbone is not None:
            optimizer = stage.optimizer  # this stage's own backbone is not pretrained
        return replace(stage, streams=streams, optimizer=optimizer)

    return [planned(stage) for stage in method.stages(task)]
