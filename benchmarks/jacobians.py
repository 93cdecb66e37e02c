"""Per-sample input Jacobians of WRN-28-2 on the CPU, beside torch.func. Prints one JSON line.

Both sides get the same weights and images, in float32, and each runs at the best of the chunk
sizes tried. Compilation is left out. Needs the torch extra.

    python benchmarks/jacobians.py [--images 64] [--repeats 3] [--chunks 1 2 4 16]
"""

import argparse
import json
import os
import platform
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import torch
from torch.nn import functional

from jaxossl.models.heads import Linear
from jaxossl.models.network import Model, Network
from jaxossl.models.wideresnet import WideResNet
from jaxossl.theory.jacobians import jacobian

CLASSES = 10
Jacobians = Callable[[np.ndarray], np.ndarray]


def torch_logits(model: Model, layout: torch.memory_format) -> Callable:
    """Variant D in evaluation mode, from one (height, width, 3) image to its logits."""
    variables = jax.tree.map(lambda array: torch.tensor(np.asarray(array)), model.variables)
    params = jax.tree.map(
        lambda w: w.permute(3, 2, 0, 1).clone(memory_format=layout) if w.ndim == 4 else w,
        variables["params"],
    )
    backbone, head = params["backbone"], params["logits"]
    statistics = variables["batch_stats"]["backbone"]

    def convolve(x, layer, stride=1):
        kernel = layer["kernel"]
        return functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)

    def activate(x, layer, running):
        x = functional.batch_norm(x, running["mean"], running["var"], layer["scale"], layer["bias"])
        return functional.leaky_relu(x, 0.1)

    def logits(image):
        x = convolve(image[None], backbone["conv1"])
        for group in (1, 2, 3):
            for index in range(4):
                name = f"block{group}_{index}"
                block, running = backbone[name], statistics[name]
                stride = 2 if group > 1 and index == 0 else 1
                active = activate(x, block["bn1"], running["bn1"])
                y = activate(convolve(active, block["conv1"], stride), block["bn2"], running["bn2"])
                shortcut = convolve(active, block["shortcut"], stride) if index == 0 else x
                x = shortcut + convolve(y, block["conv2"])
        features = activate(x, backbone["bn1"], statistics["bn1"]).mean(dim=(0, 2, 3))
        return features @ head["kernel"] + head["bias"]

    return logits


def torch_jacobians(model: Model, layout: torch.memory_format) -> Jacobians:
    per_sample = torch.func.vmap(torch.func.jacrev(torch_logits(model, layout)))

    def run(images: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous(memory_format=layout)
        return per_sample(x).permute(0, 1, 3, 4, 2).numpy()

    return run


def jax_jacobians(model: Model) -> Jacobians:
    compiled = jax.jit(partial(jacobian, lambda x: model(x)["logits"]))
    return lambda images: np.asarray(compiled(images))


def images_per_second(run: Jacobians, images: np.ndarray, chunk: int, repeats: int) -> float:
    chunks = images[: len(images) // chunk * chunk].reshape(-1, chunk, *images.shape[1:])
    run(chunks[0])
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        for part in chunks:
            run(part)
        seconds.append(time.perf_counter() - start)
    return round(len(chunks) * chunk / float(np.median(seconds)), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chunks", type=int, nargs="+", default=[1, 2, 4, 16])
    options = parser.parse_args()
    if options.images < max(options.chunks):
        parser.error("--images must be at least the largest of --chunks")

    jax.config.update("jax_platforms", "cpu")
    images = np.random.default_rng(0).random((options.images, 32, 32, 3), np.float32)
    network = Network(WideResNet(28, 2), (("logits", Linear(CLASSES)),))
    model = Model(network, jax.jit(network.init)(jax.random.key(0), images[:1]))
    sides = {
        "jaxossl": jax_jacobians(model),
        "torch_contiguous": torch_jacobians(model, torch.contiguous_format),
        "torch_channels_last": torch_jacobians(model, torch.channels_last),
    }
    speeds = {
        name: {c: images_per_second(run, images, c, options.repeats) for c in options.chunks}
        for name, run in sides.items()
    }
    ours, *theirs = (max(by_chunk.values()) for by_chunk in speeds.values())
    found, expected, _ = (run(images[: min(options.chunks)]) for run in sides.values())
    result = {
        "speedup": round(ours / max(theirs), 2),
        "images_per_second_by_chunk": speeds,
        "relative_difference": float(np.linalg.norm(found - expected) / np.linalg.norm(expected)),
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        "jax": jax.__version__,
        "torch": torch.__version__,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
