"""Orbax checkpoints of everything that a run needs to go on exactly."""

import hashlib
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxossl import storage
from jaxossl.errors import RunError

log = logging.getLogger("jaxossl")
KEPT = 2  # so that a damaged newest one has a predecessor
CHEAP_SAVE_SECONDS = 0.5


class Checkpoints:
    """Saves trees of arrays and numbers under their step. A save is atomic."""

    def __init__(self, folder: Path, seconds: float) -> None:
        import orbax.checkpoint as ocp

        self._folder, self._seconds = folder.resolve(), seconds
        self._due = time.monotonic() + seconds
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(KEPT),
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
        )
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, step: int, tree: Mapping[str, Any]) -> None:
        import orbax.checkpoint as ocp

        if step == self._manager.latest_step():
            return
        began = time.monotonic()
        # Orbax spends milliseconds on every array, and refuses empty ones: it gets one buffer.
        buffer = storage.pack(tree)
        items = ocp.args.Composite(
            state=ocp.args.StandardSave({"bytes": np.frombuffer(buffer, np.uint8)}),
            check=ocp.args.JsonSave({"sha256": hashlib.sha256(buffer).hexdigest()}),
        )
        try:
            self._manager.save(step, args=items, force=True)
        except (OSError, ValueError) as error:
            raise RunError(f"Could not save a checkpoint in {self._folder}: {error}") from error
        now = time.monotonic()
        self._due = now + self._seconds * max(1, (now - began) / CHEAP_SAVE_SECONDS)

    def latest(self) -> dict[str, Any] | None:
        """The newest checkpoint, or None if there is none."""
        import orbax.checkpoint as ocp

        step = self._manager.latest_step()
        if step is None:
            return None
        items = ocp.args.Composite(state=ocp.args.StandardRestore(), check=ocp.args.JsonRestore())
        restored = self._manager.restore(step, args=items)
        return storage.unpack(np.asarray(restored["state"]["bytes"]).tobytes())
