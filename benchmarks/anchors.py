"""Time and peak memory of WAD's nearest-anchor search, as one line of JSON.

    python benchmarks/anchors.py [--anchors 10000] [--pool 1000000]

The embeddings are random. Time includes compilation. The host's peak is the whole process's, so it
includes the embeddings and, on a CPU, the batches. A sample of rows is checked against NumPy.
"""

import argparse
import json
import resource
import sys
import time

import jax
import numpy as np

from jaxossl import runtime
from jaxossl.methods.wad.anchors import search

CHECKED = 500


def largest_error(found, embeddings, anchors, labels):
    rows = np.linspace(0, len(embeddings) - 1, CHECKED).astype(int)
    z, a = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (embeddings[rows], anchors))
    by_class = np.stack([(z @ a[labels == k].T).max(axis=1) for k in np.unique(labels)], axis=1)
    q, p = np.sort(by_class, axis=1)[:, -2:].T
    chosen = by_class[np.arange(CHECKED), found.label[rows]]
    return float(np.abs([found.p[rows] - p, found.q[rows] - q, chosen - p]).max())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--anchors", type=int, default=10_000)
    parser.add_argument("--pool", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--classes", type=int, default=100)
    options = parser.parse_args()

    runtime.prepare()
    rng = np.random.default_rng(0)
    embeddings = rng.standard_normal((options.pool, options.width), np.float32)
    anchors = rng.standard_normal((options.anchors, options.width), np.float32)
    labels = np.arange(options.anchors) % options.classes

    start, cpu_start = time.perf_counter(), time.process_time()
    found = search(embeddings, anchors, labels)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start

    unit = 1 if sys.platform == "darwin" else 1024  # of ru_maxrss
    on_device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    result = {
        **vars(options),
        "devices": runtime.describe_devices(),
        "seconds": round(seconds, 1),
        "cpu_seconds": round(cpu_seconds, 1),
        "host_peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9, 2),
        "device_peak_gb": on_device and round(on_device / 1e9, 2),
        "largest_error": largest_error(found, embeddings, anchors, labels),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
