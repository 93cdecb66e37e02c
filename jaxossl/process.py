"""Settings of the whole process that make jaxossl faster. A library call undoes them at its end.

JAX is imported only when it is needed, so that the command line starts at once.
"""

import contextlib
import logging
import threading
from collections.abc import Iterator

from jaxossl import allocator
from jaxossl.paths import cache_folder

_lock = threading.Lock()
_undo = contextlib.ExitStack()
_blocks = 0  # of `tuned` that are open, on all threads
_claimed = False


@contextlib.contextmanager
def tuned() -> Iterator[None]:
    """Within this block, compiled programs are cached on disk and freed memory is kept for reuse.

    It is also a decorator. Blocks may nest or overlap, and the last to end undoes the settings.
    """
    global _blocks
    with _lock:
        if not _blocks:
            _use_compilation_cache()
            allocator.keep_freed_memory()
            _undo.callback(allocator.return_freed_memory)
        _blocks += 1
    try:
        yield
    finally:
        with _lock:
            if not _claimed:  # in a claimed process, no block ever counts as ended
                _blocks -= 1
            if not _blocks:
                _undo.close()


def claim() -> None:
    """For a program that owns its process: `tuned` then lasts. Call it before JAX computes."""
    global _claimed
    _claimed = True
    allocator.share_one_heap()
    allocator.keep_freed_memory()


def is_claimed() -> bool:
    return _claimed


@contextlib.contextmanager
def root_logger_kept() -> Iterator[None]:
    """For calls of Orbax and TFDS, whose logging library gives a bare root logger a handler.

    If that stayed, the user's own `logging.basicConfig` would do nothing.
    """
    was_bare = not logging.root.handlers
    try:
        yield
    finally:
        if was_bare:
            logging.root.handlers.clear()


def _use_compilation_cache() -> None:
    """Use our folder, unless the user has chosen one."""
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    def configure(values: dict[str, object]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        reset_cache()  # otherwise JAX goes on with the cache that it has opened

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        ours: dict[str, object] = {
            "jax_compilation_cache_dir": str(cache_folder("compiled")),
            "jax_persistent_cache_min_compile_time_secs": 0.05,
        }
        _undo.callback(configure, {name: getattr(jax.config, name) for name in ours})
        configure(ours)
