"""Times every feature through the command line and Python, on a pool and on one ten times larger.

    python benchmarks/features.py [--pool 4000] [--only train predict ...] [--methods csi ...]

Prints one JSON line a measurement. Run it twice to time it with compiled programs cached.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from common import KNOWN, images_of, random_task, timed_process
from PIL import Image

import jaxossl
from jaxossl import catalog, runtime
from jaxossl.data import ImageFormat, open_source
from jaxossl.review.report import write_report
from jaxossl.training.rehearsal import Rehearsal

STEPS = 50
FEATURES = ["start", "load", "train", "predict", "analyze", "report", "frozen", "steps"]
numbers = itertools.count()


def show(feature, size, **figures):
    print(json.dumps({"feature": feature, "size": size, **figures}), flush=True)


def seconds(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return round(time.perf_counter() - began, 2)


def command(*arguments):
    return timed_process("-m", "jaxossl", *arguments)


def pool_file(size):
    np.savez(f"pool{size}.npz", images=images_of(np.arange(size) % 10))
    return f"pool{size}.npz"


def start(size):
    show("--help", 0, cli=command("--help"))
    Image.fromarray(images_of([0])[0]).save("one.png")
    command("predict", "run", "one.png")
    show("predict one image, second time", 1, cli=command("predict", "run", "one.png"))


def load(size):
    Path(f"files{size}").mkdir()
    for number, image in enumerate(images_of(np.arange(size) % 10)):
        Image.fromarray(image).save(f"files{size}/{number}.png", compress_level=1)

    def read():
        open_source(f"files{size}", labeled=False).load(ImageFormat(32, 3))

    show("load PNG files", size, api=seconds(read), api_cached=seconds(read))


def train(size):
    """Sieve with few steps, so that the time is that of screening and of writing the results."""
    pool, settings = pool_file(size), {"backbone": "small", "steps": STEPS}
    api = seconds(jaxossl.fit, "labeled.npz", pool, out=f"run{next(numbers)}", **settings)
    flags = "--labeled", "labeled.npz", "--unlabeled", pool, "--backbone", "small", "--steps", STEPS
    cli = command("train", *flags, "--out", f"run-of-{size}")
    show(f"train {STEPS} steps and screen", size, api=api, cli=cli)


def predict(size):
    pool = pool_file(size)
    cli = command("predict", "run", pool, "--out", "out.csv")
    show("predict", size, api=seconds(jaxossl.predict, "run", pool), cli=cli)


def analyze(size):
    model, images = jaxossl.load("run"), images_of(np.arange(size // 40) % 10)
    command("analyze", "run", pool_file(size // 40 if size < 10_000 else 50))
    cli = command("analyze", "run", pool_file(len(images)), "--out", "out.csv")
    weights = jaxossl.theory.head_weights(model)
    api = seconds(
        jaxossl.theory.sample_table, model.logits, model.features, images, head_weights=weights
    )
    show("analyze", len(images), api=api, cli=cli)


def report(size):
    if not (run := Path(f"run-of-{size}")).exists():
        train(size)
    show("report", size, api=seconds(write_report, run), cli=command("report", run))
    show("suggest", size, cli=command("suggest", run))


def frozen(size):
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(10, 384)), np.arange(300) % KNOWN
    for name, classes in (("few", labels), ("many", np.arange(size) % 10)):
        features = centres[classes] + 2 * rng.normal(size=(len(classes), 384))
        np.savez(name, embeddings=np.float32(features), labels=classes)
    api = seconds(jaxossl.fit, "few.npz", "many.npz", out=f"run{next(numbers)}")
    sources = "--labeled", "few.npz", "--unlabeled", "many.npz"
    cli = command("train", *sources, "--out", f"run{next(numbers)}")
    show("train on embeddings", size, api=api, cli=cli)


def steps(size, methods):
    """Each method: a step of each stage in Python, and a short run on the command line."""
    task = random_task("small", size)
    flags = "--labeled", "labeled.npz", "--unlabeled", pool_file(size), "--steps", STEPS
    for name in methods:
        cli = command("train", *flags, "--method", name, "--out", f"run{next(numbers)}")
        show(f"train {STEPS} steps of {name} and screen", size, cli=cli)
        stages = catalog.method_class(name)().stages(task)
        for stage, run in zip(stages, Rehearsal(task, stages).runners(), strict=True):
            began, count = time.perf_counter(), run() + run() + run()
            step = (time.perf_counter() - began) / count
            figures = {
                "ms": round(1e3 * step, 1),
                "images_per_s": round(stage.images_per_step / step),
            }
            show(f"step of {name}, {stage.name}", size, **figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pool", type=int, default=4000, help="images in the smaller pool")
    parser.add_argument("--only", nargs="+", default=FEATURES, choices=FEATURES)
    methods = list(catalog.METHODS)
    parser.add_argument("--methods", nargs="+", default=methods, choices=methods, help="for steps")
    args = parser.parse_args()
    runtime.prepare()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        labels = np.arange(300) % KNOWN
        np.savez("labeled.npz", images=images_of(labels), labels=labels)
        jaxossl.fit("labeled.npz", pool_file(args.pool), out="run", backbone="small", steps=STEPS)
        timers = {name: globals()[name] for name in FEATURES}
        timers["steps"] = partial(steps, methods=args.methods)
        for feature in args.only:
            for size in [args.pool] if feature == "start" else [args.pool, 10 * args.pool]:
                timers[feature](size)


if __name__ == "__main__":
    main()
