"""Training curves, as history.jsonl and for TensorBoard."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxossl.paths import replacing


def read_history(path: Path) -> list[dict[str, Any]]:
    """The whole lines of `path`; a kill may have cut the last one short."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


class History:
    """Appends one line an entry. Entries past `resumed_at` are dropped, as they will be redone."""

    def __init__(self, folder: Path, resumed_at: int) -> None:
        from tensorboardX import SummaryWriter

        self._path = folder / "history.jsonl"
        kept = [entry for entry in read_history(self._path) if entry["step"] <= resumed_at]
        with replacing(self._path) as partial:
            partial.write_text("".join(json.dumps(entry) + "\n" for entry in kept))
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=resumed_at + 1)

    def add(self, step: int, stage: str, seconds: float, values: Mapping[str, float]) -> None:
        entry = {"step": step, "stage": stage, "seconds": round(seconds, 2), **values}
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        for name, value in values.items():
            self._board.add_scalar(f"{stage}/{name}", value, step)

    def close(self) -> None:
        self._board.close()
