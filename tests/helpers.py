"""Small synthetic data and a way to run the command line."""

import contextlib
import os
import subprocess
import sys

import numpy as np

SIDE = 8


def shapes(labels, seed=0, side=SIDE):
    """Noisy uint8 images (N, side, side, 1), with a fixed smooth pattern for each class."""
    patterns = np.random.default_rng(1234).random((20, 4, 4)) > 0.5
    images = np.kron(patterns[np.asarray(labels, int)], np.ones((side // 4, side // 4)))
    noise = np.random.default_rng(seed).normal(0, 0.08, images.shape)
    return np.uint8(255 * np.clip(0.15 + 0.7 * images + noise, 0, 1))[..., None]


def open_set(labels_per_class=8, pool=120, test=100):
    """Keyword arguments for `jaxossl.fit`: classes 0 to 2 are known, 3 and 4 are not."""
    labels, tests = np.arange(3).repeat(labels_per_class), np.arange(test) % 5
    return {
        "labeled": (shapes(labels, 1), labels),
        "unlabeled": shapes(np.arange(pool) % 5, 2),
        "test": (shapes(tests, 3), tests),
    }


def open_set_files(folder, **sizes):
    """The same as .npz files, as arguments for `jaxossl train`."""
    arguments = []
    for name, value in open_set(**sizes).items():
        images, labels = value if isinstance(value, tuple) else (value, None)
        np.savez(folder / name, images=images, **({} if labels is None else {"labels": labels}))
        arguments += [f"--{name}", str(folder / f"{name}.npz")]
    return arguments


@contextlib.contextmanager
def compilations():
    """Gives a list that grows by one for each program that JAX compiles or loads from its cache."""
    from jax import monitoring

    programs = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            programs.append(details)

    monitoring.register_event_duration_secs_listener(listen)
    try:
        yield programs
    finally:
        monitoring.unregister_event_duration_listener(listen)


def command(*arguments):
    return [sys.executable, "-m", "jaxossl", *map(str, arguments)]


def run_cli(*arguments, env=None, **options):
    env = {**os.environ, **(env or {})}
    return subprocess.run(command(*arguments), capture_output=True, text=True, env=env, **options)


def imported_by(*arguments):
    """The modules that a successful command imports."""
    done = run_cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0, done.stderr
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
