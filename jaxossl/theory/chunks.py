"""Jacobians of many images, a few at a time, so that memory does not grow with their number."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxossl import memory, runtime
from jaxossl.errors import InputError
from jaxossl.theory.inputs import batch_of_inputs, one_input, output_shape
from jaxossl.theory.jacobians import Function, value_and_rows
from jaxossl.threads import map_ahead, worker_count

Summarize = Callable[[Array, Array, Array], dict[str, Array]]
Table = dict[str, np.ndarray]

# Pixels in one call, counted once a backward pass. A CPU is fastest while they fit its cache.
CPU_PIXELS = 16 * 32 * 32
ACCELERATOR_PIXELS = 2048 * 32 * 32
MIN_PASSES = 8  # fewer would repeat the forward pass too often
MAX_THREADS = 8  # each holds a chunk's activations


def pass_budget(image_shape: tuple[int, ...]) -> int:
    """The backward passes in one call, where the device has the memory for them."""
    budget = CPU_PIXELS if runtime.on_cpu() else ACCELERATOR_PIXELS
    return max(budget // math.prod(image_shape[:-1]), MIN_PASSES)


def plan(passes: int, classes: int) -> tuple[int, int]:
    """How many images, and how many rows of their Jacobians, a call of so many passes computes."""
    calls = math.ceil(classes / passes)
    return max(passes // classes, 1), math.ceil(classes / calls)


def compile_jacobians(
    function: Function, image_shape: Sequence[int], chunk_size: int | None = None
) -> Callable[[np.ndarray], np.ndarray]:
    """The fast way to `jacobian` for many images: from a NumPy array of them, to one of Jacobians.

    Unlike `jacobian`, the result cannot be differentiated or traced.

    Args:
        function: From a batch of images in [0, 1] to `(batch, outputs)`.
        image_shape: Of one image, with no batch axis.
        chunk_size: Images in one call; by default chosen from their size and the outputs.
    """
    image_shape = one_input(image_shape)
    run = compile_summary(function, image_shape, lambda x, f, rows: {"rows": rows}, chunk_size)
    return lambda images: run(images)["rows"].reshape(len(images), -1, *image_shape)


@memory.explained()
def compile_summary(
    function: Function,
    image_shape: tuple[int, ...],
    summarize: Summarize,
    chunk_size: int | None = None,
) -> Callable[[np.ndarray], Table]:
    """From images to the columns that `summarize(x, function(x), flattened Jacobians)` gives.

    The images are uint8, or floats in [0, 1]. They are read one slice at a time, so a memory map
    will do. All compiling is done here, for one shape of chunk.
    """
    shape = output_shape(function, np.zeros((2, *image_shape), np.float32))
    if shape[:-1] != (2,):
        raise InputError(
            f"For 2 images the network returns shape {shape}, not (2, outputs). Pass a function "
            "that returns one vector an image."
        )
    classes = shape[-1]
    passes, rows_of = pass_budget(image_shape), jax.jit(partial(value_and_rows, function))

    @jax.jit
    def columns_of(x: Array, outputs: Array, blocks: tuple[Array, ...]) -> dict[str, Array]:
        return summarize(x, outputs, jnp.concatenate(blocks, axis=1)[:, :classes])

    def inputs(halvings: int) -> tuple[jax.ShapeDtypeStruct, np.ndarray]:
        size, block = plan(passes >> halvings, classes)
        directions = np.eye(math.ceil(classes / block) * block, classes, dtype=np.float32)
        example = jax.ShapeDtypeStruct((chunk_size or size, *image_shape), jnp.float32)
        return example, directions.reshape(-1, block, classes)

    def programs(halvings: int) -> list[jax.stages.Lowered]:
        example, directions = inputs(halvings)
        traced = rows_of.trace(example, directions[0])
        logits, rows = traced.out_info
        return [traced.lower(), columns_of.lower(example, logits, (rows,) * len(directions))]

    # The summary's own views of each image count towards its program's peak.
    halvings = memory.halvings(programs, passes)
    example, directions = inputs(halvings)
    size = example.shape[0]
    # Compiled ahead, because the threads below do not inherit the caller's JAX settings.
    jacobian_rows, columns = (program.compile() for program in programs(halvings))

    def run_chunk(images: np.ndarray, start: int) -> Table:
        part = np.asarray(images[start : start + size])
        x = np.zeros(example.shape, np.float32)
        x[: len(part)] = part / np.float32(255) if part.dtype == np.uint8 else part
        outputs, blocks = zip(*(jacobian_rows(x, some) for some in directions), strict=True)
        found = columns(x, outputs[0], blocks)
        return {name: np.asarray(column)[: len(part)] for name, column in found.items()}

    @memory.explained()
    def run(images: np.ndarray) -> Table:
        images = batch_of_inputs(images)
        if images.shape[1:] != image_shape:
            raise InputError(f"images have shape {images.shape}. Each must be {image_shape}.")
        table: Table = {}
        starts = range(0, len(images), size)
        # XLA runs a chunk this small mostly on one core, so each core gets chunks of its own.
        threads = min(worker_count(), MAX_THREADS) if runtime.on_cpu() else 2
        results = map_ahead(partial(run_chunk, images), starts, threads)
        for start, found in zip(starts, results, strict=True):
            for name, column in found.items():
                if name not in table:
                    table[name] = np.empty((len(images), *column.shape[1:]), column.dtype)
                table[name][start : start + size] = column
        return table

    return run
