"""One checkpoint on disk, written and read with Orbax.

It has two items. "arrays" is the tree of arrays under their own names, which Orbax alone restores.
"description" is JSON with the rest (numbers, text and the shapes of empty arrays) and a checksum.
"""

import asyncio
import contextlib
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxossl import process, storage

KEPT = 2  # so that a damaged newest checkpoint has a predecessor
ARRAYS, DESCRIPTION = "arrays", "description"
CHECKSUM_BYTES = 32  # SHA-256


def write(folder: Path, step: int, tree: Mapping[str, Any]) -> None:
    """Save `tree` as `folder/step`, all or nothing. Then Orbax removes all but the newest two."""
    arrays: dict[str, np.ndarray] = {}
    layout = storage.describe(tree, arrays)
    # Orbax refuses arrays without elements.
    empty = {name: [x.shape, x.dtype.name] for name, x in arrays.items() if not x.size}
    filled = {name.removeprefix("/"): x for name, x in arrays.items() if x.size}
    description = {"layout": layout, "empty": empty, "sha256": _checksum(layout, arrays)}

    with _orbax() as (ocp, alone, handlers):
        _drop_damaged_dates(ocp, folder)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(KEPT),
            enable_async_checkpointing=False,
            multiprocessing_options=alone,
            create=False,
        )
        items = {
            ARRAYS: ocp.args.PyTreeSave(unflatten_dict(filled, sep="/")),
            DESCRIPTION: ocp.args.JsonSave(description),
        }
        with ocp.CheckpointManager(folder, options=options, handler_registry=handlers) as manager:
            manager.save(step, args=ocp.args.Composite(**items), force=True)


def read(path: Path) -> dict[str, Any]:
    """The tree that was saved at `path`. Damage raises an error, which may be of any type."""
    if not (path / ARRAYS).exists():
        return _read_format_1(path)
    with _orbax() as (ocp, alone, handlers):
        handler = ocp.CompositeCheckpointHandler(handler_registry=handlers)
        items = {ARRAYS: ocp.args.PyTreeRestore(), DESCRIPTION: ocp.args.JsonRestore()}
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            saved = checkpointer.restore(path, ocp.args.Composite(**items))

    description = saved[DESCRIPTION]
    arrays = {f"/{name}": np.asarray(x) for name, x in flatten_dict(saved[ARRAYS], sep="/").items()}
    arrays |= {name: np.zeros(*form) for name, form in description["empty"].items()}
    if _checksum(description["layout"], arrays) != description["sha256"]:
        raise ValueError("its checksum does not match")
    return storage.rebuild(description["layout"], arrays)


def _drop_damaged_dates(ocp: Any, folder: Path) -> None:
    """One unreadable date would stop every save. Without its file, Orbax dates the folder."""
    for checkpoint in ocp.step.standard_name_format().find_all(folder):
        try:
            _ = checkpoint.commit_timestamp
        except Exception:  # damage surfaces as any kind of error
            (checkpoint.path / "_CHECKPOINT_METADATA").unlink()


def _checksum(layout: Any, arrays: Mapping[str, np.ndarray]) -> str:
    """Orbax checks none of its JSON files, and fills in zeros for some missing data."""
    digest = hashlib.sha256(json.dumps(layout).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.shape, array.dtype.name]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _read_format_1(path: Path) -> dict[str, Any]:
    """Format 1 has one byte array: a checksum, then the tree as `storage.pack` writes it."""
    with _orbax() as (ocp, alone, _):
        handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            buffer = checkpointer.restore(path)["bytes"].tobytes()
    checksum, packed = buffer[:CHECKSUM_BYTES], buffer[CHECKSUM_BYTES:]
    if hashlib.sha256(packed).digest() != checksum:
        raise ValueError("its checksum does not match")
    tree = storage.unpack(packed)
    tree["state"]["ema"] = tree["state"].pop("average")
    return tree


@contextlib.contextmanager
def _orbax() -> Iterator[tuple[Any, Any, Any]]:
    """Orbax with its log silenced, options to wait for no other host, and the items' handlers."""
    import orbax.checkpoint as ocp

    with process.root_logger_kept(), _silenced():
        alone = ocp.options.MultiprocessingOptions(active_processes={0})
        trees = ocp.PyTreeCheckpointHandler(
            use_compression=False,  # weights hardly compress, so trying would only take time
            multiprocessing_options=alone,
            type_handler_registry=_array_handlers(ocp),
        )
        texts = ocp.JsonCheckpointHandler(multiprocessing_options=alone)
        handlers = ocp.handlers.create_default_handler_registry(
            **{ARRAYS: trees, DESCRIPTION: texts}
        )
        yield ocp, alone, handlers


def _array_handlers(ocp: Any) -> Any:
    """Orbax's handler of NumPy arrays, except that a failed write waits for the others.

    Orbax would leave them running, and on a full disk each would then print a traceback.
    """
    writes: list[asyncio.Future[None]] = []

    class Patient(ocp.type_handlers.NumpyHandler):
        async def _open_and_write(self, *arguments: Any, **keywords: Any) -> None:
            write = asyncio.ensure_future(super()._open_and_write(*arguments, **keywords))
            writes.append(write)
            try:
                await write
            except Exception:
                await asyncio.wait(writes)
                raise

    return ocp.type_handlers.create_type_handler_registry((np.ndarray, Patient()))


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    its_log = logging.getLogger("absl")
    level = its_log.level
    its_log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        its_log.setLevel(level)
