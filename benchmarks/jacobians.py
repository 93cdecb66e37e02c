"""Per-sample input Jacobians of WRN-28-2 on the CPU, beside torch.func. Prints one JSON line.

Both sides get the same weights and images, in float32, and compilation is left out. The speed-up
is `compile_jacobians` at its defaults over the best that torch.func reaches: in either memory
layout, at any chunk size tried, with the cores sharing each chunk or taking one chunk each.
Needs the torch extra.

    python benchmarks/jacobians.py [--images 64] [--repeats 3] [--chunks 1 4 16]
"""

import argparse
import json
import os
import platform
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import torch

from jaxossl.crosscheck import networks
from jaxossl.exchange.state_dict import state_dict
from jaxossl.models.heads import Linear
from jaxossl.models.network import Model, Network
from jaxossl.models.wideresnet import WideResNet
from jaxossl.theory import compile_jacobians, jacobian

CLASSES = 10
CORES = os.cpu_count() or 1
Jacobians = Callable[[np.ndarray], np.ndarray]


def torch_jacobians(model: Model, layout: torch.memory_format) -> Jacobians:
    net = networks.WideResNet(CLASSES).eval().requires_grad_(False)
    net.load_state_dict({key: torch.from_numpy(array) for key, array in state_dict(model).items()})
    net.to(memory_format=layout)
    per_sample = torch.func.vmap(torch.func.jacrev(lambda image: net(image[None])[0]))

    def run(images: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous(memory_format=layout)
        return per_sample(x).permute(0, 1, 3, 4, 2).numpy()

    return run


def in_chunks(run: Callable, size: int, threads: int, images: np.ndarray) -> np.ndarray:
    chunks = np.split(images, len(images) // size)
    torch.set_num_threads(CORES // threads)
    if threads == 1:
        return np.concatenate([run(chunk) for chunk in chunks])
    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate(list(pool.map(run, chunks)))


def images_per_second(run: Jacobians, images: np.ndarray, repeats: int) -> float:
    run(images)
    seconds = timeit.repeat(lambda: run(images), number=1, repeat=repeats)
    return round(len(images) / float(np.median(seconds)), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chunks", type=int, nargs="+", default=[1, 4, 16])
    options = parser.parse_args()
    if any(options.images % size for size in options.chunks):
        parser.error("--images must be a multiple of every one of --chunks")

    jax.config.update("jax_platforms", "cpu")
    images = np.random.default_rng(0).random((options.images, 32, 32, 3), np.float32)
    network = Network(WideResNet(28, 2), (("logits", Linear(CLASSES)),))
    model = Model(network, jax.jit(network.init)(jax.random.key(0), images[:1]))

    def logits(x):
        return model(x)["logits"]

    ours = {
        "compile_jacobians": compile_jacobians(logits, images.shape[1:]),
        "jit(jacobian), chunk 1": partial(in_chunks, jax.jit(partial(jacobian, logits)), 1, 1),
    }
    theirs = {
        f"{layout}, chunk {size}, {threads} at once": partial(
            in_chunks, torch_jacobians(model, layout), size, threads
        )
        for layout in (torch.contiguous_format, torch.channels_last)
        for size in options.chunks
        for threads in sorted({1, CORES})
    }
    speeds = {
        name: images_per_second(run, images, options.repeats)
        for name, run in (ours | theirs).items()
    }
    best = max(theirs, key=speeds.__getitem__)
    found, expected = ours["compile_jacobians"](images), theirs[best](images)
    # The median, because rounding can flip a ReLU, which changes that image's Jacobian.
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)
    ]
    result = {
        "speedup": round(speeds["compile_jacobians"] / speeds[best], 2),
        "images_per_second": speeds,
        "median_relative_difference": float(np.median(errors)),
        "machine": f"{platform.machine()}, {CORES} cores",
        "jax": jax.__version__,
        "torch": torch.__version__,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
