"""Calling the library leaves the process as it was."""

import asyncio
import logging
import os
import platform
import resource
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxossl
from jaxossl import dispatch, process
from tests.faults.toy import BACKBONE, METHOD, Toy, toy_trainer
from tests.helpers import open_set

MB = 2**20
on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")


def in_new_process(function, folder):
    code = f"from tests.devices.test_process import *; {function.__name__}(Path({str(folder)!r}))"
    tuning = ("MALLOC_", "GLIBC_TUNABLES", "JAX_COMPILATION")
    env = {name: value for name, value in os.environ.items() if not name.startswith(tuning)}
    env["JAXOSSL_CACHE"] = str(folder / "cache")
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=env, check=True)


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def kept_after_freeing():
    before = resident()
    np.ones(400 * MB, np.uint8)
    return resident() - before


def settings():
    loggers = [logging.getLogger(name) for name in (None, "jaxossl", "absl", "jax")]
    return {
        "jax": dict(jax.config.values),
        "environment": dict(os.environ),
        "loggers": [(log.level, log.propagate, [*log.handlers]) for log in loggers],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "warnings": [*warnings.filters],
        "numpy": (np.geterr(), np.random.get_state()[1].tolist()),
        "event loop": asyncio.get_event_loop(),
        "folder": Path.cwd(),
    }


def use_the_library(folder):
    # What other packages do when they are imported is their business.
    import orbax.checkpoint  # noqa: F401
    import sklearn.cluster  # noqa: F401

    import jaxossl.runs.pipeline

    def failing():
        with pytest.raises(jaxossl.RunError):
            toy_trainer(method=Toy(nan_from=0)).train()

    asyncio.set_event_loop(asyncio.new_event_loop())
    data, before = open_set(), settings()
    calls = [
        lambda: jaxossl.fit(**data, method=METHOD, backbone=BACKBONE, steps=6, out=folder / "run"),
        lambda: jaxossl.predict(folder / "run", data["unlabeled"]),
        failing,
    ]
    for call in calls:
        call()
        after = settings()
        assert [(before[key], after[key]) for key in before if before[key] != after[key]] == []
        assert kept_after_freeing() < 100 * MB

    # Our programs were cached, and the user's own are not.
    cached = set((folder / "cache" / "compiled").iterdir())
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.jit(lambda x: jnp.sin(x @ x))(np.eye(3))
    assert cached and set((folder / "cache" / "compiled").iterdir()) == cached


@on_glibc
@pytest.mark.slow
def test_fitting_predicting_and_failing_leave_the_process_as_it_was(tmp_path):
    in_new_process(use_the_library, tmp_path)


def reuse_memory(folder):
    @jax.jit
    def hungry(x):  # a loop's state cannot be fused away, so it takes 144 MB of scratch memory
        def body(index, table):
            return table.at[index].add(table[index + 1])

        return jax.lax.fori_loop(0, x[0, 0].astype(int), body, x @ x.T).sum()

    def page_faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        dispatch.run_here(hungry, x).block_until_ready()
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    x = np.ones((6000, 8), np.float32)
    jax.config.update("jax_compilation_cache_dir", str(folder / "mine"))
    page_faults()  # as in a notebook, XLA's threads are running before the library is called
    before = resident()
    with process.tuned():
        with process.tuned():
            assert jax.config.jax_compilation_cache_dir == str(folder / "mine")
        assert np.median([page_faults() for _ in range(7)]) < 14 * MB / resource.getpagesize()
        assert resident() > before + 120 * MB
    assert resident() < before + 70 * MB
    assert jax.config.jax_compilation_cache_dir == str(folder / "mine")


@on_glibc
@pytest.mark.slow
def test_scratch_memory_is_reused_during_a_call_and_given_back_at_its_end(tmp_path):
    in_new_process(reuse_memory, tmp_path)


def test_a_program_that_runs_here_is_traced_once_and_raises_its_own_errors():
    traces = []

    @jax.jit
    def double(x):
        traces.append(threading.current_thread())
        if x.ndim:
            raise jaxossl.InputError("no vectors")
        return 2 * x

    assert (double(np.array(1.0)), dispatch.run_here(double, np.array(2.0))) == (2, 4)
    assert traces == [threading.current_thread()]
    with pytest.raises(jaxossl.InputError, match="no vectors"):
        dispatch.run_here(double, np.ones(2))
