"""One run on several hosts. All take the same steps; the first, the writer, has the run folder.

Every host must call `anyone`, `check_same`, `from_writer`, `from_each` and `write_in` at the same
point of the run.
"""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxossl import runtime, storage
from jaxossl.errors import InputError, RunError

log = logging.getLogger("jaxossl")
COORDINATOR, PROCESSES, RANK = "JAXOSSL_COORDINATOR", "JAXOSSL_PROCESSES", "JAXOSSL_RANK"
PARTING_SECONDS = 60  # how long a host that ends waits for the others
BLOCK_BYTES = 2**22  # of each host's message, on a device at one time
T = TypeVar("T")


def cluster(environment: Mapping[str, str]) -> dict[str, Any] | None:
    """The arguments of `jax.distributed.initialize`, or None for a process that works alone."""
    address, count, rank = (environment.get(name, "") for name in (COORDINATOR, PROCESSES, RANK))
    if count == "1":
        return None
    if address or count or rank:
        well_formed = ":" in address and count.isdecimal() and rank.isdecimal()
        if not well_formed or int(rank) >= int(count):
            raise InputError(
                f"{COORDINATOR}={address!r}, {PROCESSES}={count!r} and {RANK}={rank!r}. Set them "
                "to the first host's HOST:PORT, the number of processes, and this one's, from 0."
            )
        return {
            "coordinator_address": address,
            "num_processes": int(count),
            "process_id": int(rank),
            "cluster_detection_method": "deactivate",
        }
    # SLURM_NTASKS is also set in a batch script, where only one process runs; a step is `srun`.
    in_step = "SLURM_STEP_NODELIST" in environment and "SLURM_ARRAY_TASK_ID" not in environment
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", environment.get("SLURM_NTASKS", 1)))
    if not in_step or tasks == 1 or _is_interactive(environment):
        return None
    return {
        "cluster_detection_method": "slurm",
        "num_processes": tasks,
        "local_device_ids": _own_gpus(environment),
    }


def _is_interactive(environment: Mapping[str, str]) -> bool:
    """Whether a shell of `srun --pty` started this process. The other tasks then never come."""
    task = environment.get("SLURM_TASK_PID", "")
    if "SLURM_PTY_PORT" not in environment or task == str(os.getpid()):
        return False
    # A step started from that shell inherits the variable, but its tasks read no terminal.
    task_input = Path(f"/proc/{task}/fd/0")
    return not os.access(task_input, os.F_OK) or task_input.resolve().is_relative_to("/dev/pts")


def _own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """This task's share of the GPUs that it sees, which may be its own or the whole node's.

    JAX takes the one numbered SLURM_LOCALID, which a task that sees only its own does not have.
    """
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if not visible or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    seen = len(visible.split(","))
    if asked := environment.get("SLURM_GPUS_PER_TASK"):  # as "2" or "a100:2"
        count = min(int(asked.rpartition(":")[2]), seen)
    else:  # Every task needs as many, so go by the fullest node of, say, "4(x2),3".
        tasks = re.findall(r"(?:^|,)(\d+)", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
        count = max(seen // max(map(int, tasks), default=seen), 1)
    first = int(environment.get("SLURM_LOCALID", 0)) * count
    return [(first + n) % seen for n in range(count)]


def connect() -> None:
    """Join the job's other processes, if it has any. This must precede JAX's first computation."""
    arguments = cluster(os.environ)
    if arguments is None or jax.distributed.is_initialized():
        return
    log.info("Waiting for the job's other processes. %s=1 runs this one alone.", PROCESSES)
    # This service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**arguments, shutdown_timeout_seconds=PARTING_SECONDS)
    except RuntimeError as error:
        raise RunError(f"Could not join the job's other processes: {error}") from error
    if not runtime.is_writer():
        log.setLevel(logging.WARNING)


def own_mesh() -> Mesh:
    """This host's devices, for work in which the other hosts take no part."""
    return Mesh(np.array(jax.local_devices()), ("batch",))


def anyone(*flags: bool) -> list[bool]:
    """For each flag, whether it is set on any host."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags, np.int32)).any(axis=0).tolist()


def check_same(request: object) -> None:
    """Refuse to go on unless `request` has the same `repr` on every host."""
    if len(set(from_each(lambda: hashlib.sha256(repr(request).encode()).hexdigest()))) > 1:
        raise InputError(
            "The hosts have different data or settings. Give them all the same, or set "
            f"{PROCESSES}=1 for each to work alone."
        )


def from_writer(act: Callable[[], T]) -> T:
    """Call `act` on the writer alone. Every host gets its storable result, or its error."""
    if jax.process_count() == 1:
        return act()
    return _tell(act, _broadcast)[0] if runtime.is_writer() else _understand(_broadcast(b""))


def from_each(act: Callable[[], T]) -> list[T]:
    """Call `act` on every host. All get every storable result, in order, or one host's error."""
    if jax.process_count() == 1:
        return [act()]
    return [_understand(message) for message in _tell(act, _exchange)[1]]


def write_in(folder: Path, write: Callable[[], T]) -> T:
    """`from_writer`, for a function that writes to `folder`, whose disk may be full."""

    def explained() -> T:
        try:
            return write()
        except OSError as error:
            raise RunError(
                f"Could not write in {folder}: {error.strerror or error}. What was saved is kept. "
                "Free some space or mend the disk, and repeat the command."
            ) from error

    return from_writer(explained)


def _tell(act: Callable[[], T], send: Callable[[bytes], Any]) -> tuple[T, Any]:
    """Send what `act` returns or raises. Gives its result, and that of `send`."""
    try:
        result = act()
    except Exception as error:
        send(storage.pack({"error": str(error), "input": isinstance(error, InputError)}))
        raise
    return result, send(b"" if result is None else storage.pack({"result": result}))


def _understand(message: bytes) -> Any:
    reply: Any = storage.unpack(message) if message else {"result": None}
    if "error" in reply:
        raise (InputError if reply["input"] else RunError)(reply["error"])
    return reply["result"]


def _exchange(message: bytes) -> list[bytes]:
    """Every host's message. They travel in blocks, as together they may not fit on a device."""

    def gather(block: bytes) -> np.ndarray:
        return multihost_utils.process_allgather(np.frombuffer(block, np.uint8))

    sizes = [int.from_bytes(size.tobytes()) for size in gather(len(message).to_bytes(8))]
    starts = range(0, max(sizes), BLOCK_BYTES)
    blocks = [gather(message[at : at + BLOCK_BYTES].ljust(BLOCK_BYTES)) for at in starts]
    return [b"".join(block[host] for block in blocks)[:size] for host, size in enumerate(sizes)]


def _broadcast(message: bytes) -> bytes:
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
    if not size:
        return b""
    padded = np.frombuffer(message.ljust(size), np.uint8)
    return multihost_utils.broadcast_one_to_all(padded).astype(np.uint8).tobytes()
