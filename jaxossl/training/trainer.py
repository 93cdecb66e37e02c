"""The one trainer: stages, rounds, chunks and checkpoints."""

import bisect
import contextlib
import copy
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxossl import dispatch, hosts, process, runtime
from jaxossl.errors import RunError
from jaxossl.models.network import Model
from jaxossl.training import schedule
from jaxossl.training.checkpoints import CHECKPOINTS, Checkpoints
from jaxossl.training.history import History, Tally
from jaxossl.training.progress import Meter
from jaxossl.training.rounds import Round, Task
from jaxossl.training.stage import Stage, Terms
from jaxossl.training.start import BATCHES, Place
from jaxossl.training.step import Chunk, Learner, State, compile_chunk
from jaxossl.training.stopping import StoppedError, stop_requests
from jaxossl.training.table import Sampler

log = logging.getLogger("jaxossl")
HISTORY_ENTRIES = 100  # about this many for each stage
# A chunk is the steps of one compiled call. On an accelerator it stays within both of these limits.
CHUNK_STEPS, CHUNK_BYTES = 25, 2**28


class Trainer:
    """Trains `stages` in order. With a `folder`, it resumes from the newest checkpoint there.

    Every random draw is a function of the seed, the stage and the step, and a checkpoint is taken
    before a step's refresh, so a resumed run repeats an unbroken one exactly.

    Args:
        steps: The length of the whole run, which the stages share.
        folder: Where to keep checkpoints and the history. Without it, nothing is written.
        checkpoint_seconds: The time between checkpoints.
        chunk_steps: The steps of one compiled call. By default 1 on a CPU, else up to 25.
        chunks: Those of another trainer of the same stages, which has compiled them already.
    """

    def __init__(
        self,
        task: Task,
        stages: Sequence[Stage],
        steps: int,
        folder: Path | None = None,
        checkpoint_seconds: float = 15.0,
        chunk_steps: int | None = None,
        chunks: Sequence[Chunk] | None = None,
    ) -> None:
        runtime.warn_of_old_gpu()
        self.task, self.stages, self.folder = task, stages, folder
        self.lengths = schedule.stage_steps(stages, steps)
        self.learners = [Learner.of(stage, task) for stage in stages]
        self.chunks = chunks or [compile_chunk(learner) for learner in self.learners]
        self.chunk_steps = chunk_steps
        self.checkpoints = folder and Checkpoints(folder / CHECKPOINTS, checkpoint_seconds)
        self.finished: dict[str, Model] = {}
        self.archive: dict[str, Any] = {}
        self.number = 0  # of the current stage
        self._tally = Tally()
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        """Training time over all starts of the run, without the steps that had to be redone."""
        return time.monotonic() - self._began

    @process.tuned()
    def train(self) -> Round:
        """Run to the end, and return the final round for `Method.finish`."""
        state = self._resume()
        done = 0 if state is None else self._run_step(int(state.step))
        with contextlib.ExitStack() as stack:
            meter = Meter(sum(self.lengths), self._images(len(self.stages), 0))
            stack.callback(meter.close)
            history = None
            if self.folder is not None:
                history = stack.enter_context(contextlib.closing(History(self.folder, done)))
            while True:
                state = state or self.first_state()
                with stop_requests() as stop:
                    state = self._run_stage(state, stop, meter, history)
                if self.number + 1 == len(self.stages):
                    return self._round(state)
                model = self.learners[self.number].model(state)
                self.finished[self.stages[self.number].name] = jax.device_get(model)
                self.number, self._tally, state = self.number + 1, Tally(), None

    def first_state(self) -> State:
        """The current stage's state before its first step."""
        return self._place().first_state(self.archive)

    def _run_stage(
        self, state: State, stop: Callable[[], bool], meter: Meter, history: History | None
    ) -> State:
        stage, steps = self.stages[self.number], self.lengths[self.number]
        chunk, length = self.chunks[self.number], self.chunk_length()
        refreshes = schedule.round_starts(stage, steps)
        entries = range(0, steps, max(length, math.ceil(steps / HISTORY_ENTRIES / length) * length))
        pauses = sorted({*refreshes, *entries, steps})
        sampler = self.sampler(state)
        step = int(state.step)
        running: list[tuple[Terms, int, int]] = []  # chunks whose terms are not yet in the tally

        while step < steps:
            if step in refreshes:
                state = self.refresh(state, stop)
                sampler = self.sampler(state)
            count = min(length, pauses[bisect.bisect(pauses, step)] - step)
            rows = sampler.draw(step, length)
            images = tuple(map(self.task.take, rows))
            state, terms = dispatch.run_here(chunk, state, rows, images, count)
            step += count
            running.append((terms, count, step))
            stopping, due = hosts.anyone(stop(), bool(self.checkpoints and self.checkpoints.due()))
            saving, logging_now = stopping or due or step == steps, step == steps or step in entries
            # Reading a chunk's terms waits for it, so the last stays unread while training goes on.
            while len(running) > (0 if saving or logging_now or step in refreshes else 1):
                self._count(*running.pop(0))
            if logging_now:
                entry, done = self._tally.take(), self._run_step(step)
                meter.show(stage.name, done, self._images(self.number, step), entry["loss"])
                if history is not None:
                    history.add(done, stage.name, self.seconds, entry)
            if saving:
                self._save(state)
            if stopping:
                raise self._stopped(step)
        return state

    def chunk_length(self) -> int:
        """The most steps that one compiled call of the current stage takes."""
        if self.chunk_steps is not None:
            return self.chunk_steps
        step_bytes = 4 * self.stages[self.number].images_per_step * math.prod(self.task.image_shape)
        return 1 if runtime.on_cpu() else int(np.clip(CHUNK_BYTES // step_bytes, 1, CHUNK_STEPS))

    def sampler(self, state: State) -> Sampler:
        """What draws the current stage's batches, by the sampling weights in `state`."""
        seed = self.task.seed, self.number, BATCHES
        return Sampler(self.stages[self.number].streams, state.memory, seed)

    def refresh(self, state: State, stop: Callable[[], bool]) -> State:
        def take(rows: np.ndarray) -> Any:
            # A scheduler kills soon after SIGTERM, maybe before a large pool is scanned.
            if any(hosts.anyone(stop())):
                self._save(state)
                raise self._stopped(int(state.step))
            return self.task.take(rows)

        run, refresh = self._round(state), self.stages[self.number].refresh
        run.task = dataclasses.replace(self.task, take=take)
        assert refresh is not None
        refresh(run)
        self.archive = run.archive
        memory = jax.tree.map(
            lambda old, new: np.asarray(new, old.dtype).reshape(old.shape), state.memory, run.memory
        )
        self._tally.round_log = {name: float(value) for name, value in run.log.items()}
        return dataclasses.replace(state, memory=runtime.replicate(memory))

    def _round(self, state: State) -> Round:
        # The callback gets copies, so that a refresh that is stopped half-way changes nothing.
        memory, archive = jax.tree.map(np.array, state.memory), copy.deepcopy(self.archive)
        model = self.learners[self.number].model(state)
        return self._place().round(model, memory, int(state.step), archive)

    def _place(self) -> Place:
        number = self.number
        return Place(self.learners[number], self.task, self.lengths[number], number, self.finished)

    def _run_step(self, step: int) -> int:
        """A step of the current stage, counted from the start of the run."""
        return sum(self.lengths[: self.number]) + step

    def _images(self, number: int, step: int) -> int:
        """The images trained on before `step` of stage `number`."""
        lengths = [*self.lengths[:number], step]
        return sum(
            n * stage.images_per_step for n, stage in zip(lengths, self.stages, strict=False)
        )

    def _count(self, terms: Terms, count: int, step: int) -> None:
        terms = jax.device_get(terms)
        self._check_finite(terms, step)
        self._tally.add(terms, count)

    def _check_finite(self, named: dict[str, Any], step: int) -> None:
        for name, tree in named.items():
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
                saved = self.checkpoints and self.checkpoints.step
                kept = f" The last good checkpoint, of step {saved}, is kept." if saved else ""
                raise RunError(
                    f"{name!r} turned NaN or infinite by step {self._run_step(step)}, so the run "
                    f"stopped.{kept} Start a new run with a lower learning rate (--set rate=..., "
                    "or fine_tune_rate=... on a pretrained backbone)."
                )

    def _stopped(self, step: int) -> StoppedError:
        saved = " and saved. The same command resumes it" if self.checkpoints else ""
        return StoppedError(f"Stopped at step {self._run_step(step)}{saved}.")

    def _save(self, state: State) -> None:
        state = jax.device_get(state)
        self._check_finite({"weights": state.variables}, int(state.step))
        if self.checkpoints:
            # Optax's states are classes, so only their arrays are stored. `_resume` rebuilds them.
            tree = {
                "stage": self.number,
                "state": {**vars(state), "optimizer": jax.tree.leaves(state.optimizer)},
                "archive": self.archive,
                "finished": {name: model.variables for name, model in self.finished.items()},
                "seconds": self.seconds,
                "tally": vars(self._tally),
            }
            self.checkpoints.save(self._run_step(int(state.step)), tree)

    def _resume(self) -> State | None:
        saved = self.checkpoints.latest() if self.checkpoints else None
        if saved is None:
            return None
        self.number, self.archive = saved["stage"], saved["archive"]
        self._began, self._tally = self._began - saved["seconds"], Tally(**saved["tally"])
        self.finished = {
            learner.stage.name: Model(learner.network, saved["finished"][learner.stage.name])
            for learner in self.learners[: self.number]
        }
        state = State(**saved["state"])
        optimizer = self.stages[self.number].optimizer(state.steps)
        structure = jax.tree.structure(jax.eval_shape(optimizer.init, state.variables["params"]))
        state = dataclasses.replace(state, optimizer=jax.tree.unflatten(structure, state.optimizer))
        log.info("Resuming from step %s.", f"{self._run_step(int(state.step)):,}")
        return runtime.replicate(state)
