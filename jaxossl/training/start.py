"""A stage's place in a run, which decides its first state and what its callbacks are given."""

import bisect
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxossl import runtime
from jaxossl.models.network import Model
from jaxossl.training import schedule
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.step import Learner, State
from jaxossl.training.weights import starting_variables

INITIAL, BATCHES, ROUNDS = range(3)  # independent random streams


def first_state(learner: Learner, task: Task, steps: int) -> State:
    """The state before step 0 of a method's first stage, for a training loop of your own.

    It is the state that `Trainer` starts from. `steps` is the stage's length, which its learning
    rate schedule and its ramps follow.
    """
    return Place(learner, task, steps).first_state({})


@dataclass(frozen=True)
class Place:
    """Stage `number` of a run, which takes `steps` and follows the `finished` stages."""

    learner: Learner
    task: Task
    steps: int
    number: int = 0
    finished: dict[str, Model] = field(default_factory=dict)

    def first_state(self, archive: dict[str, Any]) -> State:
        """The stage's `start` and `begin` run here, and may change `archive`."""
        task, stage, network = self.task, self.learner.stage, self.learner.network
        rng = np.random.default_rng([task.seed, self.number, INITIAL])
        previous = next(reversed(self.finished.values()), None)
        variables = starting_variables(stage, task, int(rng.integers(2**32)), previous)
        run = self.round(Model(network, variables), task.first_memory(), -1, archive)
        if stage.start is not None:
            run.model = Model(network, stage.start(variables, run))
        if stage.begin is not None:
            stage.begin(run)
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        build = jax.jit(self.learner.first_state, out_shardings=runtime.replicated())
        return build(run.model.variables, run.memory, self.steps, key)

    def round(self, model: Model, memory: Memory, step: int, archive: dict[str, Any]) -> Round:
        """The run before `step` of the stage. Step −1 stands for `start` and `begin`."""
        stage, pool = self.learner.stage, self.task.pool
        rng = np.random.default_rng([self.task.seed, self.number, ROUNDS, step + 1])
        size = schedule.scan_size(stage, self.steps)
        return Round(
            task=self.task,
            model=model,
            finished=self.finished,
            memory=memory,
            archive=archive,
            index=bisect.bisect_left(schedule.round_starts(stage, self.steps), step),
            progress=max(step, 0) / self.steps,
            sample=pool if len(pool) <= size else np.sort(rng.choice(pool, size, replace=False)),
            rng=rng,
        )
