"""Times a method's steps, for a budget of minutes and for benchmarks."""

import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxossl.methods.rounds import Task
from jaxossl.methods.stage import Stage
from jaxossl.training import schedule
from jaxossl.training.step import State, compile_chunk
from jaxossl.training.trainer import Trainer

PROBE_SECONDS = 0.5


def stage_runners(task: Task, stages: Sequence[Stage]) -> Iterator[Callable[[], int]]:
    """For each stage, a compiled function that takes one chunk of steps and returns how many."""
    trainer = Trainer(task, stages, steps=100_000)
    for number, learner in enumerate(trainer.learners):
        trainer.number = number
        state = trainer.first_state()
        trainer.finished[learner.stage.name] = jax.device_get(learner.model(state))
        run = _runner(trainer, state)
        run()
        yield run


def _runner(trainer: Trainer, state: State) -> Callable[[], int]:
    chunk = compile_chunk(trainer.learners[trainer.number])
    sampler, length = trainer.sampler(state), trainer.chunk_length()

    def run() -> int:
        nonlocal state
        rows = sampler.draw(int(state.step), length)
        state, _ = chunk(state, rows, tuple(map(trainer.task.take, rows)), length)
        jax.block_until_ready(state)
        return length

    return run


def steps_within(seconds: float, task: Task, stages: Sequence[Stage]) -> int:
    """The steps that fit into `seconds` from now, with the rounds and the final scoring."""
    began, costs = time.monotonic(), []
    for stage, run in zip(stages, stage_runners(task, stages), strict=True):
        start, steps, elapsed = time.monotonic(), 0, 0.0
        # Hosts must take the same steps, so all go by the first one's clock.
        while elapsed < PROBE_SECONDS:
            steps += run()
            elapsed = _agreed(time.monotonic() - start)
        rounds = 1 + schedule.SCANNED_PER_TRAINED / 2 if stage.refresh else 1
        costs.append(1.05 * rounds * elapsed / steps)
    per_step = np.average(costs, weights=[stage.share for stage in stages])
    scoring = 2 * task.size * per_step / schedule.images_per_step(stages)
    # The trainer and the scoring compile again, for about half as long as the probe has.
    left = seconds - 1.5 * _agreed(time.monotonic() - began) - scoring
    return max(sum(stage.floor for stage in stages), int(_agreed(left) / per_step))


def _agreed(value: float) -> float:
    return float(multihost_utils.broadcast_one_to_all(np.float32(value)))
