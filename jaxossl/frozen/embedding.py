"""Each image's features from a frozen backbone, computed once and kept on disk."""

import collections
import contextlib
import hashlib
import json
import logging
import sqlite3
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

from jaxossl import storage
from jaxossl.data import ImageSet, Source
from jaxossl.data.cache import worker_count
from jaxossl.errors import InputError
from jaxossl.models.network import Model
from jaxossl.models.pretrained import Pretrained
from jaxossl.paths import cache_folder

logger = logging.getLogger("jaxossl")
CPU_BATCH, ACCELERATOR_BATCH = 4, 128  # on a CPU, few enough for the activations to stay in cache
REPORT_SECONDS = 10
_CACHE_VERSION = 1  # raise it when the same image and weights give other features


def embed_source(source: Source, pretrained: Pretrained) -> ImageSet:
    """The float32 features of every readable image. Only those not in the cache are computed."""
    model, keys = pretrained.model(), source.content_keys()
    pixels = jax.ShapeDtypeStruct((1, *pretrained.format.shape), np.uint8)
    features = np.zeros((len(source), _features.eval_shape(model, pixels).shape[1]), np.float32)
    rows_of = collections.defaultdict(list)
    for row, key in enumerate(keys):
        rows_of[key].append(row)

    damage: dict[int, str] = {}
    with _open_cache(pretrained) as cache:
        missing = []
        for key, rows in rows_of.items():
            if found := cache.execute("SELECT value FROM features WHERE key = ?", [key]).fetchone():
                features[rows] = np.frombuffer(found[0], np.float32)
            else:
                missing.append(rows[0])

        for done, values, skipped in _embed(source, np.array(missing, int), model, pretrained):
            with cache:  # one transaction, so a kill loses only the last moments
                for row, value in zip(done, values, strict=True):
                    features[rows_of[keys[row]]] = value
                    cache.execute(
                        "REPLACE INTO features VALUES (?, ?)", [keys[row], value.tobytes()]
                    )
            damage |= {copy: why for row, why in skipped.items() for copy in rows_of[keys[row]]}

    kept = np.setdiff1d(np.arange(len(source)), list(damage))
    paths, files = source.paths, source.files
    return ImageSet(
        features[kept] if damage else features,
        [paths[row] for row in kept],
        None if source.labels is None else source.labels[kept],
        [(paths[row], damage[row]) for row in sorted(damage)],
        None if files is None else [files[row] for row in kept],
        kept,
    )


@jax.jit
def _features(model: Model, pixels: UInt8[Array, "batch h w 3"]) -> Float[Array, "batch features"]:
    # Full float32, as in prediction: a pool image must score the same there.
    with jax.default_matmul_precision("highest"):
        return model(pixels.astype(np.float32) / 255)["features"]


Embedded = tuple[np.ndarray, np.ndarray, dict[int, str]]  # rows, their features, damaged rows


def _embed(
    source: Source, rows: np.ndarray, model: Model, pretrained: Pretrained
) -> Iterator[Embedded]:
    """Decode and embed these rows, batch by batch, and report the progress."""
    if not len(rows):
        return
    on_cpu = jax.default_backend() == "cpu"
    size = CPU_BATCH if on_cpu else ACCELERATOR_BATCH
    pixels = jax.ShapeDtypeStruct((size, *pretrained.format.shape), np.uint8)
    model = jax.device_put(model)
    forward = _features.lower(model, pixels).compile()

    def embed(start: int, batch: ImageSet) -> Embedded:
        padded = np.pad(batch.images, [(0, size - len(batch)), (0, 0), (0, 0), (0, 0)])
        values = np.asarray(forward(model, padded))[: len(batch)]
        done = rows[batch.kept]
        damaged = np.setdiff1d(rows[start : start + size], done).tolist()
        return (
            done,
            values,
            {row: why for row, (_, why) in zip(damaged, batch.skipped, strict=True)},
        )

    logger.info(f"Embedding {len(rows):,} images; the cache keeps them for later runs.")
    started = reported = time.monotonic()
    # One small batch cannot keep every core busy, so several run at once.
    threads = worker_count() if on_cpu else 2
    running: collections.deque[Future[Embedded]] = collections.deque()
    with ThreadPoolExecutor(threads) as workers:
        for number, batch in enumerate(source.select(rows).batches(pretrained.format, size)):
            running.append(workers.submit(embed, number * size, batch))
            if len(running) <= threads:
                continue
            yield running.popleft().result()
            if (now := time.monotonic()) - reported > REPORT_SECONDS:
                done, reported = (number + 1 - threads) * size, now
                speed = done / (now - started)
                logger.info(
                    f"Embedded {done:,} of {len(rows):,} images, {speed:,.0f} a second; "
                    f"{(len(rows) - done) / speed / 60:.1f} minutes left."
                )
        yield from (future.result() for future in running)


def _cache_path(pretrained: Pretrained) -> Path:
    """One file for each backbone, weights and image format."""
    arrays: dict[str, np.ndarray] = {}
    description = storage.describe((_CACHE_VERSION, pretrained.model(), pretrained.format), arrays)
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].data)
    return cache_folder("features") / f"{digest.hexdigest()[:32]}.sqlite"


@contextlib.contextmanager
def _open_cache(pretrained: Pretrained) -> Iterator[sqlite3.Connection]:
    path = _cache_path(pretrained)
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as cache:
            # Still whole after a kill. Waiting for the disk after each batch would slow a GPU down.
            cache.execute("PRAGMA synchronous = OFF")
            cache.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, value BLOB)")
            yield cache
    except sqlite3.Error as error:
        raise InputError(
            f"Cannot use the feature cache {path} ({error}). If it is damaged, delete it; "
            "otherwise set JAXOSSL_CACHE to a writable folder with free space."
        ) from error
