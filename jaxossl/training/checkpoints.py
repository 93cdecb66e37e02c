"""A run's checkpoints: when one is due, which one to resume, and what to do about damage."""

import errno
import itertools
import logging
import os
import shutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxossl import hosts
from jaxossl.errors import InputError
from jaxossl.training import orbax_format

log = logging.getLogger("jaxossl")
CHECKPOINTS = "checkpoints"  # in the run folder
CHEAP_SAVE_SECONDS = 0.5  # after a slower save, the next one is due later in proportion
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
        hosts.write_in(self._folder, lambda: self._write(step, tree))
        now, self.step = time.monotonic(), step
        self._due = now + self._seconds * max(1, (now - began) / CHEAP_SAVE_SECONDS)

    def latest(self) -> dict[str, Any] | None:
        """The newest sound checkpoint, or None if none was saved."""
        self.step, tree = hosts.from_writer(self._newest_sound)
        return tree

    def _write(self, step: int, tree: Mapping[str, Any]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            _on_own_thread(orbax_format.write, self._folder, step, tree)
        except ValueError as error:  # TensorStore quotes the system's error in a long text
            reasons = (text for text in map(os.strerror, NO_ROOM) if text in str(error))
            raise OSError(next(reasons, str(error))) from error
        finally:  # Orbax would leave a failed save on a disk that is already full
            for unfinished in self._folder.glob("*.orbax-checkpoint-tmp*"):
                shutil.rmtree(unfinished, ignore_errors=True)

    def _newest_sound(self) -> tuple[int | None, dict[str, Any] | None]:
        damaged: list[int] = []
        for step in saved_steps(self._folder):
            try:
                tree = _on_own_thread(orbax_format.read, self._folder / str(step))
            except Exception:  # damage surfaces as any of a dozen kinds of error
                log.debug("Cannot read checkpoint %d.", step, exc_info=True)
                damaged.append(step)
                continue
            for newer in damaged:
                self._set_aside(newer, step)
            return step, tree
        if damaged:  # they stay in place, or the next start would quietly train from step 0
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


def _on_own_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Orbax unsets its thread's asyncio loop, and in a notebook it may patch asyncio for good."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()
