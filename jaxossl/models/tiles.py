"""Runs a function over any number of images in batches of one shape, on all devices."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxossl import dispatch, memory, process, runtime

Take = Callable[[np.ndarray], Any]  # row numbers to images
FEW = 8  # so few images get a batch of their own size class, not a full one


def to_float(images: Any) -> Array:
    """Pixels in [0, 1] from uint8 ones. Embeddings pass unchanged."""
    images = jnp.asarray(images)
    return images / np.float32(255) if images.dtype == jnp.uint8 else images


def images_per_batch(shape: tuple[int, ...], passes: int, devices: int) -> int:
    """On a CPU, few enough images for their maps to stay in cache."""
    pixels = 2**17 if runtime.on_cpu() else 2**21 * devices
    views = min(pixels // math.prod(shape[:-1]), 256 if runtime.on_cpu() else 4096)
    return max(views // passes, FEW)


@functools.cache
def _compiled(
    function: Callable[..., Any], jit: Callable[..., Any], mesh: Mesh, exact: bool
) -> jax.stages.Wrapped:
    def run(images: Array, index: Array, arguments: tuple[Any, ...], options: Any) -> Any:
        dealt = NamedSharding(mesh, PartitionSpec("batch"))
        images = jax.lax.with_sharding_constraint(to_float(images), dealt)
        with jax.default_matmul_precision("highest") if exact else contextlib.nullcontext():
            return function(images, index, *arguments, **dict(options))

    return jit(run, static_argnums=3, out_shardings=NamedSharding(mesh, PartitionSpec()))


@process.tuned()
@memory.explained()
def map_batches(
    function: Callable[..., Any],
    take: Take,
    rows: np.ndarray,
    *arguments: Any,
    jit: Callable[..., Any] = jax.jit,
    passes: int = 1,
    exact: bool = True,
    mesh: Mesh | None = None,
    **options: Any,
) -> Any:
    """Join `function(images, batch_number, *arguments, **options)` over `rows`, as NumPy arrays.

    `arguments` are pytrees and `options` are static. `rows` must not be empty. A function that
    makes `passes` views of each image gets that many times fewer images, and fewer still if its
    compiled program does not fit the device.
    With `exact`, float32 is multiplied in full, as in predictions, where a GPU would take TF32.
    Every host that has a device in `mesh`, by default all, must make the same call.
    """
    mesh = mesh or runtime.mesh()
    size = (
        FEW if len(rows) <= FEW else images_per_batch(take(rows[:1]).shape[1:], passes, mesh.size)
    )
    run, arguments = _compiled(function, jit, mesh, exact), runtime.replicate(arguments, mesh)

    def inputs(number: int, size: int) -> tuple[Any, ...]:
        images = take(np.resize(rows[number * size :][:size], size))
        return images, number, arguments, tuple(options.items())

    def programs(times: int) -> list[jax.stages.Lowered]:
        return [run.lower(*inputs(0, size >> times))]

    size >>= memory.halvings(programs, size, together=mesh.is_multi_process)

    def results() -> Iterator[Any]:
        previous = None
        for number in range(math.ceil(len(rows) / size)):
            result = dispatch.run_here(run, *inputs(number, size))
            if previous is not None:
                yield previous  # one batch behind, so that the device never waits for the host
            previous = result
        yield previous

    joined = None
    for start, result in zip(range(0, len(rows), size), results(), strict=True):
        if joined is None:
            joined = jax.tree.map(lambda x: np.empty((len(rows), *x.shape[1:]), x.dtype), result)
        for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(result), strict=True):
            whole[start : start + size] = np.asarray(part)[: len(rows) - start]
    return joined
