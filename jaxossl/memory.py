"""An accelerator's memory: sizing programs to fit it, and one clear error when they do not."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.stages import Compiled, Lowered

from jaxossl import hosts
from jaxossl.errors import RunError

# Shares of what JAX may allocate. The rest is for models at rest and the allocator's gaps.
PROGRAM_SHARE, TABLE_SHARE = 0.7, 0.2
FREE_THE_DEVICE = (
    "Stop other programs that use it (nvidia-smi lists them), or let JAX take more of it with "
    "XLA_CLIENT_MEM_FRACTION=0.95."
)


def device_bytes() -> int | None:
    """What JAX may allocate on one device: by default 75% of a card. A CPU has no such limit."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def peak_bytes(program: Compiled) -> int:
    """The memory that `program` holds on each device while it runs."""
    sizes: Any = program.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def excess(programs: Iterable[Lowered], together: bool = False) -> float:
    """The largest peak of the `programs`, as a multiple of what they may take on an accelerator.

    With `together`, every host makes the same call, and all get the worst answer.
    """

    def here() -> float:
        try:
            peak = max(peak_bytes(program.compile()) for program in programs)
        except jax.errors.JaxRuntimeError as error:
            if not _is_exhausted(error):
                raise
            return 2.0  # XLA tries kernels out as it compiles, and even that did not fit
        return peak / (PROGRAM_SHARE * (device_bytes() or math.inf))

    return max(hosts.from_each(here)) if together else here()


def halvings(
    programs: Callable[[int], Iterable[Lowered]], batch: int, together: bool = False
) -> int:
    """How often to halve a `batch`, down to 1 at most, for each of its programs to fit the device.

    `programs(n)` gives them for the batch halved n times. The answer goes by the card's size and
    not by what is free on it, so that a resumed run gets the same one.
    """
    count, most = 0, 0 if device_bytes() is None else batch.bit_length() - 1
    while count < most and (ratio := excess(programs(count), together)) > 1:
        count = min(count + math.ceil(math.log2(ratio)), most)
    return count


def exhausted(remedy: str = "") -> RunError:
    return RunError(f"The device ran out of memory. {FREE_THE_DEVICE} {remedy}".strip())


@contextlib.contextmanager
def explained(remedy: str = "") -> Iterator[None]:
    """Turn XLA's report of exhausted memory into a `RunError`, with the caller's own `remedy`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # a transfer raises the latter
        if not _is_exhausted(error):
            raise
        raise exhausted(remedy) from error


def _is_exhausted(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)
