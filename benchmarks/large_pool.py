"""Time and peak memory of `jaxossl train` as the pool grows, at a fixed number of steps.

python benchmarks/large_pool.py [--pools 40000 400000]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from common import KNOWN, images_of, timed_process


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pools", type=int, nargs="+", default=[40_000, 400_000])
    with tempfile.TemporaryDirectory() as scratch:
        labeled, pool, labels = (
            Path(scratch, "labeled.npz"),
            Path(scratch, "pool.npz"),
            np.arange(300) % KNOWN,
        )
        np.savez(labeled, images=images_of(labels), labels=labels)
        for size in parser.parse_args().pools:
            np.savez(pool, images=images_of(np.arange(size) % 10))
            flags = "--labeled", labeled, "--unlabeled", pool, "--out", Path(scratch, str(size))
            settings = "--backbone", "small-16", "--steps", 50
            figures = timed_process(
                "-m", "jaxossl", "train", *flags, *settings, env={"JAXOSSL_CACHE": scratch}
            )
            print(json.dumps({"pool": size, **figures}), flush=True)


if __name__ == "__main__":
    main()
