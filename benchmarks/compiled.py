"""Compiles jaxossl's programs for two GPUs, on a machine that needs none, and counts their work.

    python benchmarks/compiled.py [--method sieve paf] [--card h100] [--side 96] [--check]

It needs Python 3.12 and the cuda12 extra. Batches are chosen as in a run on that card. A stage's
kernels and bytes are those of one step, without its augmentation; the other programs' are those of
one batch. They are counts, not times. Seconds are this CPU's, to trace and compile.
"""

import argparse
import contextlib
import functools
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"  # the CUDA plugin then loads without looking for a card
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

import jax
import numpy as np
from absent_gpu import kernels_and_bytes, mesh_of
from common import images_of, random_task

from jaxossl import catalog, hosts, memory, runtime, theory
from jaxossl.calibration.cutoff import Cutoff
from jaxossl.data import ImageFormat, open_source
from jaxossl.frozen import embedding
from jaxossl.models.pretrained import Pretrained
from jaxossl.models.vit import VisionTransformer
from jaxossl.predictor import Predictor
from jaxossl.runs import plan
from jaxossl.runs.config import resolve
from jaxossl.training.trainer import Trainer

# XLA knows capability 8.6 as an RTX A6000. Here it has the 8 GB of an RTX 3070, which is one too.
CARDS = {"h100": ("NVIDIA H100 80GB HBM3", 80), "8.6": ("NVIDIA RTX A6000", 8)}
JAX_SHARE = 0.75  # of a card's memory, by default
METHODS = {name: {"method": name} for name in catalog.METHODS}
METHODS["paf-sgd"] = {"method": "paf", "muon": False}
LIMITS, HEADROOM = Path(__file__).with_name("compiled-limits.json"), 1.03
COUNTS = ("kernels", "gb_moved", "peak_gib")


class Compiled(Exception):
    """Ends a call of the product once it has chosen its batch, as nothing can run on the card."""


class Card:
    """Stands in for the process's devices."""

    def __init__(self, name):
        kind, gib = CARDS[name]
        self.mesh, self.limit = mesh_of(kind), JAX_SHARE * gib * 2**30

    def compile(self, call, in_loop=False):
        """The counts of each program that `call` sizes for this card."""
        halvings, rows = memory.halvings, []

        def counting(programs, batch, together=False):
            @functools.cache
            def compiled(times):
                began, done = time.process_time(), []
                for program in programs(times):
                    done.append((program, program.compile(), time.process_time() - began))
                    began = time.process_time()
                return done

            times = halvings(lambda times: [lowered for lowered, *_ in compiled(times)], batch)
            for _, program, seconds in compiled(times):
                kernels, moved = kernels_and_bytes(program.as_text(), in_loop)
                counts = kernels, moved / 1e9, memory.peak_bytes(program) / 2**30
                row = dict(zip(COUNTS, counts, strict=True))
                rows.append(row | {"halvings": times, "seconds": seconds})
            raise Compiled

        with self.standing_in(counting), contextlib.suppress(Compiled):
            call()
        return rows

    @contextlib.contextmanager
    def standing_in(self, halvings):
        def shapes(tree, over=None):
            abstract, where = jax.eval_shape(lambda: tree), runtime.replicated()
            return jax.tree.map(lambda leaf: leaf.update(sharding=where), abstract)

        def first_state(trainer):  # this has to run, so the CPU does it
            with contextlib.ExitStack() as stack:
                for (owner, name), real in originals.items():
                    stack.enter_context(mock.patch.object(owner, name, real))
                return trainer.first_state()

        replaced = {
            (runtime, "mesh"): lambda: self.mesh,
            (runtime, "replicate"): shapes,
            (runtime, "has_onednn"): lambda: False,
            (hosts, "own_mesh"): lambda: self.mesh,
            (memory, "device_bytes"): lambda: self.limit,
            (memory, "halvings"): halvings,
            (Trainer, "first_state"): first_state,
        }
        originals = {place: getattr(*place) for place in replaced}
        with contextlib.ExitStack() as stack:
            for (owner, name), stand_in in replaced.items():
                stack.enter_context(mock.patch.object(owner, name, stand_in))
            yield


def untrained_run(task, stages):
    """The last round of a run that takes no step, with each stage's first refresh done."""
    trainer = Trainer(task, stages, 100_000)
    for trainer.number, stage in enumerate(stages):
        run = trainer._round(trainer.first_state())
        if stage.refresh:
            stage.refresh(run)
        trainer.finished[stage.name], trainer.archive = run.model, run.archive
    return run


def method_programs(card, name, backbone, side):
    config, task = resolve(None, METHODS[name]), random_task(backbone, 64, labeled=48, side=side)
    method = config.build_method()
    with card.standing_in(memory.halvings):
        stages = method.stages(task)
    steps = card.compile(lambda: plan.choose_batches(config, method, task), in_loop=True)
    for stage, row in zip(stages, steps, strict=True):
        yield f"{name}: {stage.name}", row
    if name == "paf-sgd":  # the rest is as with Muon
        return

    run, images = untrained_run(task, stages), task.take(task.pool)
    model = Predictor(
        model=jax.device_get(run.model),
        detector=method.finish(run).detector,
        classes=tuple("abcdef"),
        input_shape=task.image_shape,
        format=ImageFormat(side, 3),
        mirror=True,
        cutoff=Cutoff(0.0, "nothing"),
    )
    (row,) = card.compile(lambda: model.predict(images))
    yield f"{name}: predict", row
    if name == "sieve":  # these hardly depend on the method
        (row,) = card.compile(lambda: run.scan(task.pool, task.light_and_heavy[0]))
        yield "pool scan", row
        with jax.set_mesh(card.mesh):  # it compiles for JAX's default device
            rows = card.compile(lambda: theory.sample_table(model.logits, model.features, images))
        yield from zip(("analyze: Jacobians", "analyze: bounds"), rows, strict=True)
        yield "embedding", embedding_program(card)


def embedding_program(card):
    """DINOv2-small at 224 pixels. Its weights do not matter, so they are zeros."""
    network, format = VisionTransformer(), ImageFormat(224, 3)
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, *format.shape), "f"))
    weights = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    pretrained = Pretrained(network, weights, format, np.zeros(3, "f"), np.ones(3, "f"))
    source = open_source(images_of([0]), labeled=False)
    (row,) = card.compile(lambda: embedding.embed_source(source, pretrained))
    return row


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--method", nargs="+", default=METHODS, choices=METHODS, metavar="NAME")
    parser.add_argument("--card", nargs="+", default=CARDS, choices=CARDS)
    parser.add_argument("--backbone", default="wrn-28-2")
    parser.add_argument("--side", type=int, default=32)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check", action="store_true", help=f"fail above {LIMITS.name}")
    action.add_argument("--record", action="store_true", help="write these counts, plus 3%%, there")
    args = parser.parse_args()

    limits, over = json.loads(LIMITS.read_bytes()), []
    print(f"{'':38}{'kernels':>8}{'GB moved':>10}{'peak GiB':>10}{'batch':>7}{'seconds':>9}")
    for card_name in args.card:
        card = Card(card_name)
        for method in args.method:
            for program, row in method_programs(card, method, args.backbone, args.side):
                name = f"{card_name}, {program}"
                line = "{:38}{kernels:8}{gb_moved:10.2f}{peak_gib:10.2f}{:>7}{seconds:9.0f}"
                print(line.format(name, f"1/{2 ** row['halvings']}", **row), flush=True)
                if args.record:
                    limits[name] = {key: round(HEADROOM * row[key], 2) for key in COUNTS}
                elif args.check:
                    over += [f"{name}: {key}" for key in COUNTS if row[key] > limits[name][key]]
    if args.record:
        LIMITS.write_text(json.dumps(limits, indent=1) + "\n")
    if over:
        sys.exit(f"Above the limit in {LIMITS.name}: {'; '.join(over)}")


if __name__ == "__main__":
    main()
