"""Training curves, as history.jsonl and for TensorBoard."""

import contextlib
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxossl import hosts
from jaxossl.paths import replacing

HISTORY, TENSORBOARD = "history.jsonl", "tensorboard"


@dataclass
class Tally:
    """What the next entry is made of. It is checkpointed, so resuming changes no entry."""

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


def read_history(path: Path) -> list[dict[str, Any]]:
    """The whole lines of `path`; a kill or a full disk may have cut one short."""
    entries = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            entries.append(json.loads(line))
    return entries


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
        # SummaryWriter's thread would die on a full disk, and the run would wait for it forever.
        from tensorboardX.event_file_writer import EventsWriter

        (self._folder / TENSORBOARD).mkdir(parents=True, exist_ok=True)
        path = self._folder / HISTORY
        kept = [entry for entry in read_history(path) if entry["step"] <= resumed_at]
        with replacing(path) as partial:
            partial.write_text("".join(json.dumps(entry) + "\n" for entry in kept))
        prefix = (self._folder / TENSORBOARD / "events").absolute()
        self._events = EventsWriter(str(prefix), f".{resumed_at}")
        self._board.callback(self._events.close)
        self._event(step=resumed_at + 1, session_log={"status": "START"})  # hides redone steps

    def _event(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._events.write_event(Event(wall_time=time.time(), **fields))
        self._events.flush()
