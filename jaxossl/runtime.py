"""The devices that JAX sees: their kind, their arithmetic and their mesh."""

import contextvars
import functools
import importlib.metadata
import logging
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxossl import process

ONEDNN_OPTIONS = {
    "xla_cpu_experimental_onednn_custom_call": True,
    "xla_cpu_prefer_vector_width": 512,
}
BFLOAT16_CAPABILITY = 8.0  # on older GPUs, XLA casts a bfloat16 convolution to float32 and back
# cuDNN 9.11 dropped the GPUs before capability 7.5. jax accepts the last release that has them.
CUDNN, CUDNN_CAPABILITY, LAST_CUDNN_FOR_OLD_GPUS = "nvidia-cudnn-cu12", 7.5, (9, 10, 2, 21)
_WITH_ONEDNN = contextvars.ContextVar("with_onednn", default=False)


def prepare() -> None:
    """Tune the process for good, as a benchmark may. Library code uses `process.tuned` instead."""
    process.claim()
    with process.tuned():
        warn_of_old_gpu()


@functools.cache
def warn_of_old_gpu() -> None:
    """Say so if the installed cuDNN has no code for this GPU. Its own error names no cause."""
    if (compute_capability() or CUDNN_CAPABILITY) >= CUDNN_CAPABILITY:
        return
    for cudnn in importlib.metadata.distributions(name=CUDNN):
        if tuple(map(int, re.findall(r"\d+", cudnn.version))) > LAST_CUDNN_FOR_OLD_GPUS:
            logging.getLogger("jaxossl").warning(
                f"cuDNN {cudnn.version} has no code for the {_first_device().device_kind}, so "
                "convolutions will fail. Install the last one that has: "
                f"pip install {CUDNN}=={'.'.join(map(str, LAST_CUDNN_FOR_OLD_GPUS))}"
            )


def on_cpu() -> bool:
    return _first_device().platform == "cpu"


def on_one_device() -> bool:
    return mesh().size == 1


def on_one_cpu() -> bool:
    """The usual CPU set-up, in which all cores form one device."""
    return on_cpu() and on_one_device()


def compute_capability() -> float | None:
    """Of an NVIDIA GPU, such as 8.6. Other devices have none."""
    named = getattr(_first_device(), "compute_capability", "")
    return float(named) if re.fullmatch(r"\d+\.\d+", named) else None  # AMD's is like "gfx942"


def on_hopper() -> bool:
    """An H100 or H200, which have arithmetic to spare beside their memory's speed."""
    return compute_capability() == 9.0


def _first_device() -> Any:
    return mesh().devices.flat[0]


def threads_by_columns() -> bool:
    """Until 0.11, XLA shares a convolution among a CPU's threads by columns, never by images."""
    return on_one_cpu() and jax.__version_info__ < (0, 11)


def training_dtype() -> jnp.dtype:
    """bfloat16 where it is faster, unless JAX was asked for full precision."""
    capability = compute_capability() or BFLOAT16_CAPABILITY
    fast = _WITH_ONEDNN.get() if on_cpu() else capability >= BFLOAT16_CAPABILITY
    return jnp.dtype(jnp.bfloat16 if fast and not _full_precision() else jnp.float32)


def training_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, under which `training_dtype` is bfloat16 on a CPU that gains from it."""
    if _full_precision() or not has_onednn():
        return jax.jit(function, **options)

    @functools.wraps(function)
    def traced(*arguments: Any, **keywords: Any) -> Any:
        context = contextvars.copy_context()
        context.run(_WITH_ONEDNN.set, True)
        return context.run(function, *arguments, **keywords)

    return jax.jit(traced, compiler_options=ONEDNN_OPTIONS, **options)


def _full_precision() -> bool:
    return jax.config.jax_default_matmul_precision in ("highest", "float32")  # type: ignore[attr-defined]


@functools.cache
def has_onednn() -> bool:
    """Whether XLA can hand bfloat16 to oneDNN here. Its own convolutions only know float32."""
    if jax.__version_info__ < (0, 11, 2) or platform.system() != "Linux" or not on_one_cpu():
        return False
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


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


def replicate(tree: Any, over: Mesh | None = None) -> Any:
    """Put values that are the same on every host on all devices, or on those of `over`."""
    sharding = NamedSharding(over or mesh(), PartitionSpec())

    def put(leaf: Any) -> Array:
        devices = leaf.sharding.device_set if isinstance(leaf, jax.Array) else None
        if jax.process_count() == 1 or devices == sharding.device_set:
            return jax.device_put(leaf, sharding)
        # `jax.device_put` would gather every host's copy on each device, to compare them.
        value = jax.device_get(leaf)
        return jax.make_array_from_callback(np.shape(value), sharding, lambda _: value)

    return jax.tree.map(put, tree)
