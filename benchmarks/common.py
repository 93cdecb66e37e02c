"""Made-up data and process timing for the benchmarks."""

import os
import subprocess
import sys
import time

import numpy as np

KNOWN = 6


def images_of(labels, side=32):
    """Noisy colour images with one coarse pattern for each class."""
    patterns = np.random.default_rng(0).integers(0, 160, (10, 4, 4, 3), np.uint8)
    patterns = patterns.repeat(side // 4, 1).repeat(side // 4, 2)
    noise = np.random.default_rng(len(labels)).integers(
        0, 96, (len(labels), side, side, 3), np.uint8
    )
    noise += patterns[labels]
    return noise


def random_task(backbone, pool):
    from jaxossl.methods import Task
    from jaxossl.models.backbones import build_backbone
    from jaxossl.training.table import image_table

    labels = np.arange(240) % KNOWN
    return Task(
        take=image_table(images_of(labels), images_of(np.arange(pool) % 10)),
        labels=np.r_[labels, np.full(pool, -1)],
        classes=KNOWN,
        backbone=build_backbone(backbone),
    )


def timed_process(*arguments, env=None):
    """The time and peak memory of `python ARGUMENTS`. Linux counts at least the caller's memory."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=os.environ | (env or {}),
    )
    messages = process.stderr.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed:\n{messages}")
    return {
        "seconds": round(time.perf_counter() - began, 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": usage.ru_maxrss // 1024,
    }
