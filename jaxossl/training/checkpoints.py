"""Orbax checkpoints of everything that a run needs to go on exactly."""

import contextlib
import errno
import hashlib
import itertools
import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxossl import hosts, storage
from jaxossl.errors import InputError

log = logging.getLogger("jaxossl")
CHECKPOINTS = "checkpoints"  # in the run folder
KEPT = 2  # so that a damaged newest one has a predecessor
CHEAP_SAVE_SECONDS = 0.5
CHECKSUM_BYTES = 32  # SHA-256
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def saved_steps(folder: Path) -> list[int]:
    """The steps of the checkpoints in `folder`, newest first."""
    return sorted((int(p.name) for p in folder.glob("*") if p.name.isdecimal()), reverse=True)


class Checkpoints:
    """Saves trees of arrays and numbers under their step. A save is atomic.

    Of several hosts, all call these methods, and the writer alone touches the folder.
    """

    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self._seconds = folder.resolve(), seconds
        self._due = time.monotonic() + seconds
        self.step: int | None = None  # of the newest sound checkpoint

    def due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, step: int, tree: Mapping[str, Any]) -> None:
        if step == self.step:
            return
        began = time.monotonic()
        hosts.write_in(self._folder, lambda: self._write(step, storage.pack(tree)))
        now, self.step = time.monotonic(), step
        self._due = now + self._seconds * max(1, (now - began) / CHEAP_SAVE_SECONDS)

    def latest(self) -> dict[str, Any] | None:
        """The newest sound checkpoint, or None if none was saved."""
        self.step, tree = hosts.from_writer(self._newest_sound)
        return tree

    def _write(self, step: int, packed: bytes) -> None:
        # Orbax spends milliseconds on every array, and refuses empty ones: it gets one buffer.
        buffer = np.frombuffer(hashlib.sha256(packed).digest() + packed, np.uint8)
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            with _orbax() as checkpointer:
                checkpointer.save(self._folder / str(step), {"bytes": buffer})
        except ValueError as error:  # TensorStore quotes the system's error in a long text
            reasons = (text for text in map(os.strerror, NO_ROOM) if text in str(error))
            raise OSError(next(reasons, str(error))) from error
        finally:  # what this save or a killed one left half done
            for unfinished in self._folder.glob("*.orbax-checkpoint-tmp*"):
                shutil.rmtree(unfinished, ignore_errors=True)
        for old in saved_steps(self._folder)[KEPT:]:
            shutil.rmtree(self._folder / str(old))

    def _read(self, step: int) -> dict[str, Any]:
        with _orbax() as checkpointer:
            buffer = checkpointer.restore(self._folder / str(step))["bytes"].tobytes()
        checksum, packed = buffer[:CHECKSUM_BYTES], buffer[CHECKSUM_BYTES:]
        if hashlib.sha256(packed).digest() != checksum:
            raise ValueError("its checksum does not match")
        return storage.unpack(packed)

    def _newest_sound(self) -> tuple[int | None, dict[str, Any] | None]:
        damaged: list[int] = []
        for step in saved_steps(self._folder):
            try:
                tree = self._read(step)
            except Exception:  # damage surfaces as any of a dozen kinds of error
                log.debug("Cannot read checkpoint %d.", step, exc_info=True)
                damaged.append(step)
                continue
            for newer in damaged:
                self._set_aside(newer, step)
            return step, tree
        if damaged:  # they stay in place, lest the next start quietly begin again
            raise InputError(
                f"Every checkpoint in {self._folder} is damaged (steps "
                f"{', '.join(map(str, damaged))}). Restore that folder from a copy, or move it "
                "away to train from the start."
            )
        return None, None

    def _set_aside(self, step: int, sound: int) -> None:
        names = (self._folder / f"damaged-{step}-{count}" for count in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        (self._folder / str(step)).rename(aside)
        log.warning(
            f"The checkpoint of step {step:,} is damaged, and was set aside as {aside}. "
            f"Falling back to that of step {sound:,}."
        )


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    """A checkpointer that waits for no other host and keeps its log to itself."""
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    its_log = logging.getLogger("absl")
    level = its_log.level
    its_log.setLevel(logging.CRITICAL)
    try:
        handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    finally:
        its_log.setLevel(level)
