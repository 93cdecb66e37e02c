"""Training curves, as history.jsonl and for TensorBoard."""

import contextlib
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxossl import hosts
from jaxossl.paths import write_text
from jaxossl.training.history_file import HISTORY, read_history

TENSORBOARD = "tensorboard"


@dataclass
class Tally:
    """Running sums for the history's next entry. Checkpoints hold them, so resuming is exact."""

    steps: int = 0
    totals: dict[str, float] = field(default_factory=dict)  # of the loss's terms
    round_log: dict[str, float] = field(default_factory=dict)

    def add(self, terms: Mapping[str, Any], steps: int) -> None:
        self.steps += steps
        self.totals |= {name: self.totals.get(name, 0) + float(x) for name, x in terms.items()}

    def take(self) -> dict[str, float]:
        """The means since the last entry, and the latest refresh's numbers."""
        means = {name: total / self.steps for name, total in self.totals.items()}
        self.steps, self.totals = 0, {}
        return {"loss": sum(means.values()), **means, **self.round_log}


class History:
    """Appends one line an entry. Entries past `resumed_at` are dropped, as they will be redone."""

    def __init__(self, folder: Path, resumed_at: int) -> None:
        self._folder, self._board = folder, contextlib.ExitStack()
        hosts.write_in(folder, lambda: self._open(resumed_at))

    def add(self, step: int, stage: str, seconds: float, values: Mapping[str, float]) -> None:
        entry = {"step": step, "stage": stage, "seconds": round(seconds, 2), **values}

        def append() -> None:
            with (self._folder / HISTORY).open("a") as file:
                file.write(json.dumps(entry) + "\n")
            scalars = [{"tag": f"{stage}/{name}", "simple_value": x} for name, x in values.items()]
            self._event(step=step, summary={"value": scalars})

        hosts.write_in(self._folder, append)

    def close(self) -> None:
        # Every event was flushed, so closing can only repeat an error that `add` has raised.
        with contextlib.suppress(OSError):
            self._board.close()

    def _open(self, resumed_at: int) -> None:
        # TensorBoard's own file writer has a thread, which would die on a full disk unnoticed.
        from tensorboard.summary.writer.record_writer import RecordWriter

        board, path = self._folder / TENSORBOARD, self._folder / HISTORY
        board.mkdir(parents=True, exist_ok=True)
        kept = [entry for entry in read_history(path) if entry["step"] <= resumed_at]
        write_text(path, "".join(json.dumps(entry) + "\n" for entry in kept))
        events = board / f"events.out.tfevents.{time.time_ns()}"  # read in the order of their names
        self._events = RecordWriter(self._board.enter_context(events.open("wb")))
        self._event(file_version="brain.Event:2")
        # After this event, TensorBoard hides what older files hold for the steps to be redone.
        self._event(step=resumed_at + 1, session_log={"status": "START"})

    def _event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()
