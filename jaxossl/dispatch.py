"""Runs a compiled program on the calling thread, so that a CPU can reuse its scratch memory.

XLA allocates a program's scratch memory as one block, on the thread that runs it. glibc reuses a
block above 64 MB only on the main thread, so on XLA's own threads a large network pays for page
faults at every step. JAX has no scoped switch for that, but within a host callback it runs every
program in place. A process that `process.claim` has given one heap needs none of this.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxossl import process, runtime

_waiting = threading.local()


def run_here(program: Callable[..., Any], *arguments: Any) -> Any:
    """The same as `program(*arguments)`, for a jitted `program`."""
    if process.is_claimed() or not runtime.on_one_cpu():
        return program(*arguments)
    # A program whose input is not ready would be left to one of XLA's threads after all.
    arguments = jax.block_until_ready(jax.tree.map(_on_device, arguments))
    device, outcome = jax.config.jax_default_device, Future[Any]()  # type: ignore[attr-defined]

    def call() -> None:
        try:
            with jax.default_device(device):  # a callback sets its own, which would recompile
                outcome.set_result(program(*arguments))
        except BaseException as error:  # JAX would change its type
            outcome.set_exception(error)

    _waiting.call = call
    try:
        _enter_callback().block_until_ready()
    finally:
        del _waiting.call
    return outcome.result() if outcome.done() else program(*arguments)


def _on_device(leaf: Any) -> Any:
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf


@jax.jit
def _enter_callback() -> jax.Array:
    def callback() -> np.ndarray:
        # Should JAX call this on another thread, it finds nothing, and `run_here` makes the call.
        getattr(_waiting, "call", lambda: None)()
        return np.zeros((), bool)

    return jax.pure_callback(callback, jax.ShapeDtypeStruct((), bool))
