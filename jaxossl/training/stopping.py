"""A scheduler's SIGTERM, or Ctrl-C, becomes a request that the trainer answers by saving."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from jaxossl.errors import RunError


class StoppedError(RunError):
    """The run was asked to stop, and has saved."""


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether a signal has come."""
    asked = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
    before = {number: signal.signal(number, lambda *_: asked.set()) for number in signals}
    try:
        yield asked.is_set
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
