"""The image table, and the rows that each step draws from it."""

import jax.numpy as jnp
import numpy as np

from jaxossl import runtime
from jaxossl.memory import TABLE_SHARE, device_bytes
from jaxossl.models.tiles import Take
from jaxossl.training.rounds import Memory
from jaxossl.training.stage import Stream


def image_table(labeled: np.ndarray, pool: np.ndarray, on_device: bool | None = None) -> Take:
    """A function from row numbers, of any shape, to images. The labeled rows come first.

    The table lives on the accelerator if it fits. Otherwise rows are gathered on the host, where
    `pool` may be a memory map, while the device works on the chunk before.
    """
    if on_device is None:
        on_device = labeled.nbytes + pool.nbytes < TABLE_SHARE * (device_bytes() or 0)
    if on_device:
        table = runtime.replicate(np.concatenate([labeled, pool]))
        return lambda rows: jnp.take(table, rows, axis=0, mode="clip")

    def take(rows: np.ndarray) -> np.ndarray:
        images = np.empty((*rows.shape, *labeled.shape[1:]), labeled.dtype)
        in_pool = rows >= len(labeled)
        images[~in_pool] = labeled[rows[~in_pool]]
        images[in_pool] = pool[rows[in_pool] - len(labeled)]
        return images

    return take


class Sampler:
    """Draws each stream's rows with replacement, by the sampling weights in `memory`.

    A draw depends only on `seed` and the step, so any number of devices gets the same batches.
    """

    def __init__(
        self, streams: tuple[Stream, ...], memory: Memory, seed: tuple[int, ...] = (0,)
    ) -> None:
        def cumulative(source: str) -> np.ndarray:
            weights = np.asarray(memory[source])
            totals = np.cumsum(
                weights if weights.any() else np.asarray(memory["pool"]), dtype=float
            )
            return totals / totals[-1]

        self._seed = seed
        self._streams = [(stream.size, cumulative(stream.source)) for stream in streams]

    def draw(self, first_step: int, steps: int) -> tuple[np.ndarray, ...]:
        """For each stream, row numbers of shape (steps, size)."""
        rngs = [np.random.default_rng([*self._seed, first_step + n]) for n in range(steps)]
        return tuple(
            totals.searchsorted([rng.random(size) for rng in rngs], "right").astype(np.int32)
            for size, totals in self._streams
        )
