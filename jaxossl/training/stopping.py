"""During training, SIGTERM asks the run to save and stop. Otherwise it ends the process."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from jaxossl.errors import RunError

log = logging.getLogger("jaxossl")


class StoppedError(RunError):
    """The run was asked to stop, and has saved."""


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether SIGTERM or Ctrl-C has come.

    If the block ends without an exception, the signal goes on to its earlier handler.
    """
    received: list[int] = []
    with _handling((signal.SIGTERM, signal.SIGINT), lambda number, _: received.append(number)):
        yield lambda: bool(received)
    if received:
        signal.raise_signal(received[0])


@contextlib.contextmanager
def explaining_sigterm() -> Iterator[None]:
    """Where SIGTERM would end the process without a word, say what to do next."""

    def leave(*_: Any) -> NoReturn:
        log.error("Error: Stopped, with no steps left to save. The same command resumes the work.")
        # Any library could catch an exception here. Exiting at once is safe, as writes are atomic.
        os._exit(1)

    unhandled = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with _handling([signal.SIGTERM] if unhandled else [], leave):
        yield


@contextlib.contextmanager
def _handling(signals: Iterable[int], handler: Callable[..., Any]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in signals if on_main_thread}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
