"""A method's stages, tried before the run: the memory that they need, and the time they take."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxossl import dispatch, runtime
from jaxossl.training import schedule
from jaxossl.training.rounds import Task
from jaxossl.training.stage import Stage
from jaxossl.training.step import State
from jaxossl.training.table import Sampler
from jaxossl.training.trainer import Trainer

PROBE_SECONDS = 0.5
COMPILING_SECONDS = 5.0  # of the scans and the final scoring


class Rehearsal:
    """What it compiles is kept in `chunks`, for the run's trainer to take over."""

    def __init__(self, task: Task, stages: Sequence[Stage]) -> None:
        self.task, self.stages = task, stages
        self._trainer = Trainer(task, stages, steps=100_000)
        self.chunks = self._trainer.chunks

    def programs(self) -> Iterator[jax.stages.Lowered]:
        """Each stage's chunk of steps, ready to compile."""
        for chunk, (state, sampler, length) in zip(self.chunks, self._starts, strict=True):
            yield chunk.lower(runtime.replicate(state), *self._inputs(sampler, 0, length))

    def runners(self) -> Iterator[Callable[[], int]]:
        """For each stage, a compiled function that takes a chunk of steps and returns how many."""
        for chunk, start in zip(self.chunks, self._starts, strict=True):
            run = self._runner(chunk, *start)
            run()
            yield run

    def steps_within(self, seconds: float) -> int:
        """The steps that fit into `seconds` from now, with the rounds and the final scoring."""
        began, costs = time.monotonic(), []
        for stage, run in zip(self.stages, self.runners(), strict=True):
            start, steps, elapsed = time.monotonic(), 0, 0.0
            # Hosts must take the same steps, so all go by the first one's clock.
            while elapsed < PROBE_SECONDS:
                steps += run()
                elapsed = _agreed(time.monotonic() - start)
            rounds = 1 + schedule.SCANNED_PER_TRAINED / 2 if stage.refresh else 1
            costs.append(1.05 * rounds * elapsed / steps)
        per_step = np.average(costs, weights=[stage.share for stage in self.stages])
        scoring = 2 * self.task.size * per_step / schedule.images_per_step(self.stages)
        left = seconds - _agreed(time.monotonic() - began) - scoring - COMPILING_SECONDS
        return max(sum(stage.floor for stage in self.stages), int(_agreed(left) / per_step))

    @functools.cached_property
    def _starts(self) -> list[tuple[State, Sampler, int]]:
        """Each stage's first state on the host, its sampler and the steps of its chunks."""
        trainer, starts = self._trainer, []
        for number, learner in enumerate(trainer.learners):
            trainer.number = number
            state = jax.device_get(trainer.first_state())
            if learner.stage.refresh and learner is not trainer.learners[-1]:
                trainer.refresh(state, stop=lambda: False)  # a later stage may read its archive
            trainer.finished[learner.stage.name] = learner.model(state)
            starts.append((state, trainer.sampler(state), trainer.chunk_length()))
        return starts

    def _inputs(self, sampler: Sampler, step: int, length: int) -> tuple[Any, ...]:
        rows = sampler.draw(step, length)
        return rows, tuple(map(self.task.take, rows)), length

    def _runner(self, chunk: Any, first: State, sampler: Sampler, length: int) -> Callable[[], int]:
        state = runtime.replicate(first)

        def run() -> int:
            nonlocal state
            inputs = self._inputs(sampler, int(state.step), length)
            state, _ = dispatch.run_here(chunk, state, *inputs)
            jax.block_until_ready(state)
            return length

        return run


def _agreed(value: float) -> float:
    return float(multihost_utils.broadcast_one_to_all(np.float32(value)))
