"""Our networks and training steps against an independent PyTorch reference."""

import logging
from collections.abc import Sequence

from jaxossl.crosscheck.table import Table

PARTS = ("networks", "paf", "wad teacher", "wad student")


def crosscheck(
    *,
    depth: int = 28,
    width: int = 2,
    teacher_width: int = 16,
    image_size: int = 16,
    batch_size: int = 4,
    float64: bool = False,
    seed: int = 0,
    parts: Sequence[str] = PARTS,
) -> Table:
    """Feed both sides the same weights and batches, and list how far they differ.

    `float64` applies to the training steps. docs/pytorch.md explains the rows.
    """
    from jaxossl.exchange.checkpoints import import_torch

    torch = import_torch("The cross-check")

    import jax

    from jaxossl import process, runtime
    from jaxossl.crosscheck import checks
    from jaxossl.crosscheck.bench import Bench
    from jaxossl.errors import unknown_name

    functions = checks.networks, checks.paf, checks.wad_teacher, checks.wad_student
    by_name = dict(zip(PARTS, functions, strict=True))
    for part in parts:
        if part not in PARTS:
            raise unknown_name("part", part, PARTS)
    runtime.warn_of_old_gpu()
    table = Table()
    for part in parts:
        logging.getLogger("jaxossl").info("Checking %s.", part)
        with process.tuned(), jax.default_matmul_precision("highest"), torch.random.fork_rng([]):
            torch.manual_seed(seed)
            bench = Bench(depth, width, teacher_width, image_size, batch_size, float64, seed)
            for quantity, ours, theirs, tolerance in by_name[part](bench):
                table.compare(part, quantity, ours, theirs, tolerance)
    return table
