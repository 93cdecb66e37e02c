"""glibc's malloc, tuned for XLA on a CPU. With another C library, nothing here has an effect.

XLA frees its buffers after every call. By default glibc returns them to the kernel, and up to a
third of the next step goes to page faults.
"""

import ctypes
import functools
import os
import platform
from typing import Any

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -2, -3, -4, -8
THREAD_HEAP_BYTES = 2**26  # the most that a thread other than the main one can reuse in one block
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1, M_TOP_PAD: THREAD_HEAP_BYTES}
# glibc raises both thresholds by itself as large blocks are freed, but any `mallopt` ends that for
# good. So they are left at the values where it would have stopped.
USUAL = {M_MMAP_MAX: 65536, M_TRIM_THRESHOLD: 2**26, M_TOP_PAD: 2**17, M_MMAP_THRESHOLD: 2**25}


def keep_freed_memory() -> None:
    _set(KEEPING)


def return_freed_memory() -> None:
    """Undo `keep_freed_memory`, and give the kernel what was kept."""
    _set(USUAL)
    if libc := _glibc():
        libc.malloc_trim(0)


def share_one_heap() -> None:
    """Let threads that start from now on use the main thread's heap. This cannot be undone."""
    _set({M_ARENA_MAX: 1})


def _set(options: dict[int, int]) -> None:
    if libc := _glibc():
        for option, value in options.items():
            libc.mallopt(option, value)


@functools.cache
def _glibc() -> Any:
    """None also where the user has tuned the same settings, as glibc cannot tell their values."""
    chosen = " ".join([*os.environ, os.environ.get("GLIBC_TUNABLES", "")]).lower()
    names = (f"malloc{joint}{name}" for joint in "_." for name in ("mmap_", "trim_", "top_pad"))
    is_ours = platform.libc_ver()[0] == "glibc" and not any(name in chosen for name in names)
    return ctypes.CDLL(None) if is_ours else None
