"""Each image's features from a frozen backbone, computed once and kept on disk."""

import hashlib
import json
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, UInt8

from jaxossl import hosts, memory, runtime, storage
from jaxossl.data import ImageSet, Source
from jaxossl.data.cache import database
from jaxossl.data.depth import check_scale, deep_sample
from jaxossl.data.levels import EIGHT_BITS
from jaxossl.data.loading import Damage, image_set
from jaxossl.models.network import Model
from jaxossl.models.pretrained import Pretrained
from jaxossl.models.tiles import to_float
from jaxossl.paths import cache_folder
from jaxossl.threads import map_ahead, worker_count

log = logging.getLogger("jaxossl")
# For each device. On a CPU, few enough for the activations to stay in cache.
CPU_BATCH, ACCELERATOR_BATCH = 4, 128
REPORT_SECONDS = 10
_TABLE = "features (key TEXT PRIMARY KEY, value BLOB)"
_CACHE_VERSION = 1  # raise it when the same image and weights give other features


def embed_source(source: Source, pretrained: Pretrained) -> ImageSet:
    """The float32 features of every readable image. Only those in no host's cache are computed.

    Every host must make the same call. They share the work, and all get the same features.
    """
    format = pretrained.format
    check_scale(source, format)
    if format.adaptive and format.levels is None and not deep_sample(source):
        # The same pixels as in a run on ordinary images, so the two share their features.
        pretrained = replace(pretrained, format=replace(format, levels=EIGHT_BITS))
    keys = source.gather(lambda store, rows: store.feature_keys(rows))
    model, path = pretrained.model(), _cache_path(pretrained)
    hosts.check_same((keys, path.name))
    pixels = jax.ShapeDtypeStruct((1, *pretrained.format.shape), np.uint8)
    features = np.zeros((len(source), _features.eval_shape(model, pixels).shape[1]), np.float32)
    # Of images with the same content, the first stands for all.
    _, distinct, copy_of = np.unique(keys, return_index=True, return_inverse=True)
    originals = distinct[copy_of]

    def look_up() -> np.ndarray:
        held, query = np.zeros(len(source), bool), "SELECT value FROM features WHERE key = ?"
        with database(path, _TABLE) as cache:
            for row in distinct:
                if found := cache.execute(query, [keys[row]]).fetchone():
                    features[row], held[row] = np.frombuffer(found[0], np.float32), True
        return held

    # An image comes from the first host that has it. Those that none has are shared out evenly.
    holders = np.stack(hosts.from_each(look_up))
    owners, missing = holders.argmax(axis=0), np.sort(distinct[~holders[:, distinct].any(axis=0)])
    owners[missing] = np.arange(len(missing)) % len(holders)
    mine = owners == jax.process_index()

    @memory.explained()
    def embed_share() -> tuple[Any, ...]:
        damage: Damage = {}
        with database(path, _TABLE) as cache:
            for done, values, skipped in _embed(source, missing[mine[missing]], model, pretrained):
                with cache:  # one transaction, so a kill loses only the last moments
                    entries = zip([keys[row] for row in done], map(bytes, values), strict=True)
                    cache.executemany("REPLACE INTO features VALUES (?, ?)", entries)
                features[done] = values
                damage |= skipped
        return features[mine], list(damage.items())

    reasons: Damage = {}
    for host, (values, skipped) in enumerate(hosts.from_each(embed_share)):
        features[owners == host] = values
        reasons.update(skipped)
    damage = {row: reasons[at] for row, at in enumerate(originals.tolist()) if at in reasons}
    readable = features[np.delete(originals, list(damage))]
    return image_set(source, range(len(source)), readable, damage)


@jax.jit
def _features(model: Model, pixels: UInt8[Array, "batch h w 3"]) -> Float[Array, "batch features"]:
    # Full float32, as in prediction: a pool image must score the same there.
    with jax.default_matmul_precision("highest"):
        return model(to_float(pixels))["features"]


Embedded = tuple[np.ndarray, np.ndarray, Damage]  # rows, their features, damaged rows


def _embed(
    source: Source, rows: np.ndarray, model: Model, pretrained: Pretrained
) -> Iterator[Embedded]:
    """Decode and embed these rows, in batches on this host's devices, and report the progress."""
    if not len(rows):
        return
    mesh = hosts.own_mesh()
    model, sharding = runtime.replicate(model, mesh), NamedSharding(mesh, PartitionSpec("batch"))

    def program(size: int) -> jax.stages.Lowered:
        pixels = jax.ShapeDtypeStruct((size, *pretrained.format.shape), np.uint8, sharding=sharding)
        return _features.lower(model, pixels)

    batch = CPU_BATCH if runtime.on_cpu() else ACCELERATOR_BATCH
    batch >>= memory.halvings(lambda times: [program(mesh.size * (batch >> times))], batch)
    size = mesh.size * batch
    forward = program(size).compile()

    def embed(numbered: tuple[int, ImageSet]) -> Embedded:
        number, batch = numbered
        padded = np.pad(batch.images, [(0, size - len(batch)), (0, 0), (0, 0), (0, 0)])
        values = np.asarray(forward(model, padded))[: len(batch)]
        done = rows[batch.kept]
        damaged = np.setdiff1d(rows[number * size :][:size], done).tolist()
        damage = {row: why for row, (_, why) in zip(damaged, batch.skipped, strict=True)}
        return done, values, damage

    log.info(f"Embedding {len(rows):,} images; the cache keeps them for later runs.")
    started = reported = time.monotonic()
    # One small batch cannot keep every core busy, so several run at once.
    threads = worker_count() if runtime.on_cpu() else 2
    batches = enumerate(source.select(rows).batches(pretrained.format, size))
    for count, embedded in enumerate(map_ahead(embed, batches, threads), start=1):
        yield embedded
        if (now := time.monotonic()) - reported > REPORT_SECONDS:
            done, reported = min(count * size, len(rows)), now
            speed = done / (now - started)
            log.info(
                f"Embedded {done:,} of {len(rows):,} images, {speed:,.0f} a second; "
                f"{(len(rows) - done) / speed / 60:.1f} minutes left."
            )


def _cache_path(pretrained: Pretrained) -> Path:
    """One file for each backbone, weights and image format."""
    arrays: dict[str, np.ndarray] = {}
    format = replace(pretrained.format, least_contrast=0.0)  # which changes no pixel
    description = storage.describe((_CACHE_VERSION, pretrained.model(), format), arrays)
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].data)
    return cache_folder("features") / f"{digest.hexdigest()[:32]}.sqlite"
