"""Made-up data and process timing for the benchmarks."""

import os
import statistics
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


def random_task(backbone, pool, labeled=240, side=32):
    from jaxossl.methods import Task
    from jaxossl.models.backbones import build_backbone
    from jaxossl.training.table import image_table

    labels = np.arange(labeled) % KNOWN
    return Task(
        take=image_table(images_of(labels, side), images_of(np.arange(pool) % 10, side)),
        labels=np.r_[labels, np.full(pool, -1)],
        classes=KNOWN,
        backbone=build_backbone(backbone),
    )


def median_milliseconds(runners, at_least=0.0):
    """The time of one step of each runner, which takes some steps and returns their number.

    They take five turns of `at_least` seconds, which spreads any drift of the machine over all.
    """

    def turn(run):
        began = time.perf_counter()
        steps = run()
        while time.perf_counter() - began < at_least:
            steps += run()
        return 1e3 * (time.perf_counter() - began) / steps

    turns = [{name: turn(run) for name, run in runners.items()} for _ in range(5)]
    return {name: round(statistics.median(ms[name] for ms in turns), 3) for name in runners}


# A process inherits its parent's peak memory, so a small one stands in between.
LAUNCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


def timed_process(*arguments, env=None):
    """The time and peak memory of `python ARGUMENTS`, on Linux."""
    command = [sys.executable, "-c", LAUNCHER, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{arguments} failed:\n{done.stderr}")
    figures = (round(float(figure), 2) for figure in done.stdout.split())
    return dict(zip(("seconds", "cpu_seconds", "peak_mb"), figures, strict=True))
