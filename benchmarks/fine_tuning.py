"""What fine-tuning adds to a frozen run's result, on CIFAR-10 with 10 labels a class.

    python benchmarks/fine_tuning.py cifar10.npz

The whole network starts from the frozen run's weights, its classifier included. It trains on
flipped and shifted views of the labeled images, and of the surer half of the pool's known ones.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import optax
from routes import arrays, open_set, stored

import jaxossl
from jaxossl.data import open_source

SIDE, SHIFT, BATCH, RATE = 98, 8, 32, 1e-5


def surer_half(pool):
    """Of each class's pool images that are not flagged."""
    known = [(pool["label"] == name) & ~pool["is_unknown"] for name in np.unique(pool["label"])]
    ranked = [np.flatnonzero(rows)[np.argsort(-pool["confidence"][rows])] for rows in known]
    return np.concatenate([rows[: len(rows) // 2] for rows in ranked])


def fine_tune(model, streams, steps):
    """`streams` are pairs of images and class numbers, which fill each batch equally."""
    rate = optax.warmup_cosine_decay_schedule(0, RATE, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))

    def with_params(params):
        return replace(model, variables={**model.variables, "params": params})

    @jax.jit
    def step(params, state, images, labels):
        def loss(params):
            logits = with_params(params)(images)["logits"]
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    def view(image):
        padded = np.pad(image, [(SHIFT, SHIFT), (SHIFT, SHIFT), (0, 0)], "reflect")
        top, left = rng.integers(0, 2 * SHIFT + 1, 2)
        return padded[top : top + SIDE, left : left + SIDE][:, :: rng.choice([1, -1])]

    rng, params = np.random.default_rng(0), model.variables["params"]
    state = optimizer.init(params)
    for _ in range(steps):
        drawn = [(x, y, row) for x, y in streams for row in rng.integers(len(x), size=BATCH // 2)]
        images = np.stack([view(x[row]) for x, _, row in drawn]) / np.float32(255)
        params, state = step(params, state, images, np.array([y[row] for _, y, row in drawn]))
    return with_params(jax.block_until_ready(params))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path)
    parser.add_argument("--steps", type=int, default=80)
    options = parser.parse_args()

    data = open_set(stored(options.cifar10), 10, seed=0)
    with np.load(options.cifar10) as file:
        data["test"] = arrays(file["x_test"], file["y_test"], 100)
    frozen = jaxossl.fit(**data, frozen=True, image_size=SIDE)
    labeled, pool, test = (
        frozen.read(open_source(images, labeled=False))
        for images in (data["labeled"][0], data["unlabeled"], data["test"][0])
    )
    labels, rows = data["labeled"][1], surer_half(frozen.pool)
    streams = [(labeled.images, labels), (pool.images[rows], frozen.pool["label"][rows])]
    streams = [(x, np.array([frozen.classes.index(str(name)) for name in y])) for x, y in streams]
    began = time.process_time()
    tuned = replace(frozen, model=fine_tune(frozen.model, streams, options.steps))
    print(f"Fine-tuning took {time.process_time() - began:.0f} s of CPU time.")

    scored = tuned.score(test)
    known = np.isin(data["test"][1], labels)
    guesses = np.array(frozen.classes)[scored.logits.argmax(axis=1)]
    refitted = jaxossl.fit(
        (tuned.score(labeled).features, labels),
        tuned.score(pool).features,
        test=(scored.features, data["test"][1]),
    )
    right = guesses == data["test"][1].astype(str)
    print(f"Its own classifier: accuracy {right[known].mean():.1%}")
    for name, model in (("Frozen", frozen), ("Refitted on the tuned features", refitted)):
        metrics = model.metrics["test"]
        print(f"{name}: accuracy {metrics['accuracy']:.1%}, AUROC {metrics['auroc']:.1%}")


if __name__ == "__main__":
    main()
