"""Progress with speed and time left: a bar on a terminal, else a line now and then."""

import datetime
import logging
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger("jaxossl")
LINE_SECONDS = 10


class Meter:
    """Counts images rather than steps, since the stages' steps differ in size."""

    def __init__(self, steps: int, images: int) -> None:
        console = Console(stderr=True)
        shown = log.isEnabledFor(logging.INFO) and (console.is_terminal or console.is_jupyter)
        columns = BarColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=console, disable=not shown)
        self._task = self._bar.add_task("compiling", total=images)
        self._steps, self._images = steps, images
        self._first: tuple[float, int] | None = None
        self._last_line = time.monotonic()
        self._bar.start()

    def show(self, stage: str, step: int, images: int, loss: float) -> None:
        now = time.monotonic()
        if self._first is None:  # the clock starts after the first compilation
            self._first = now, images
            return
        speed = (images - self._first[1]) / max(now - self._first[0], 1e-6)
        left = datetime.timedelta(seconds=round((self._images - images) / speed))
        text = (
            f"{stage}: step {step:,} of {self._steps:,}, loss {loss:.3f}, "
            f"{speed:,.0f} images/s, {left} left"
        )
        self._bar.update(self._task, completed=images, description=text)
        if self._bar.disable and (now - self._last_line > LINE_SECONDS or step == self._steps):
            log.info(text)
            self._last_line = now

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
