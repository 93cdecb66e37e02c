"""The process's set-up: allocator, compilation cache and device mesh."""

import ctypes
import functools
import platform

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxossl.paths import cache_folder

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


@functools.cache
def prepare() -> None:
    """Called once, before training or predicting. A cache that the user chose is kept."""
    if platform.libc_ver()[0] == "glibc":
        # XLA's CPU back end frees its buffers after every call. Left to itself, glibc returns them
        # to the kernel, and a third of a step goes to page faults.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_ARENA_MAX, 1)
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)  # never
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def training_dtype() -> jnp.dtype:
    return jnp.dtype(jnp.float32 if on_cpu() else jnp.bfloat16)


def is_writer() -> bool:
    """Of several hosts, only the first writes files."""
    return jax.process_index() == 0


@functools.cache
def mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("batch",))


def replicated() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec())


def split_batch(batch: Array) -> Array:
    """Inside `jax.jit`, deal the rows out to all devices. They need not divide evenly."""
    if jax.device_count() == 1 or jax.sharding.get_abstract_mesh().manual_axes:
        return batch  # under `jax.pmap`, they are dealt already
    return jax.lax.with_sharding_constraint(batch, NamedSharding(mesh(), PartitionSpec("batch")))


def describe_devices() -> str:
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}{hosts}"
