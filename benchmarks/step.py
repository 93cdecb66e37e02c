"""Times a second-stage step of PAF, 640 images of 32×32, beside PyTorch in the same run.

    python benchmarks/step.py --backbone small wrn-28-2 [--torch eager autocast usual tuned]

Our step draws and augments its images. PyTorch runs as
    eager     float32, channels last, on a batch that is ready, so its input costs nothing
    autocast  the same in bfloat16
    usual     float32, with Pillow augmentation in loader workers, as papers' code runs
    tuned     autocast, compiled, with fused SGD and, on a GPU, in one CUDA graph

`usual` needs torchvision, and `tuned` a C++ compiler.
"""

import argparse
import itertools
import json
import os
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU too

import jax
import numpy as np
import torch
from common import median_milliseconds, random_task

from jaxossl import runtime
from jaxossl.crosscheck import networks, paf_reference
from jaxossl.methods.paf import Paf
from jaxossl.training.rehearsal import Rehearsal

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLASSES = 6
SIZES = {"first": 64, "second": 64, "upright": 64, "weak": 128, "strong": 128}


class SmallPafNet(networks.SmallNet):
    def __init__(self):
        super().__init__(CLASSES, size=32)
        self.classify, self.fc = self.fc, torch.nn.Identity()
        self.projection, self.turn = (networks.two_layers(128, 128, n) for n in (128, 4))

    def features(self, x):
        return self((x - 0.5) / 0.25)


def torch_network(backbone):
    if backbone == "small":
        return SmallPafNet()
    depth, width = map(int, backbone.split("-")[1:])
    return paf_reference.PafNet(CLASSES, depth, width)


class PillowBatches(torch.utils.data.IterableDataset):
    def __iter__(self):
        from PIL import Image
        from torchvision import transforms

        rng = np.random.default_rng()
        images = rng.integers(0, 256, (2000, 32, 32, 3), np.uint8)
        weak = [
            transforms.RandomHorizontalFlip(),
            transforms.RandomCrop(32, 4, padding_mode="reflect"),
        ]
        strong = [
            *weak,
            transforms.RandAugment(),
            transforms.ToTensor(),
            transforms.RandomErasing(1),
        ]
        views = dict.fromkeys(SIZES, transforms.Compose([*weak, transforms.ToTensor()]))
        views["strong"] = transforms.Compose(strong)
        while True:
            yield {
                name: torch.stack(
                    [views[name](Image.fromarray(x)) for x in rng.choice(images, size)]
                )
                for name, size in SIZES.items()
            }


def torch_runner(backbone, mode):
    """A function that takes some steps, waits for them and returns their number."""
    tuned, layout = (
        mode == "tuned",
        torch.contiguous_format if mode == "usual" else torch.channels_last,
    )
    net = torch_network(backbone).to(DEVICE, memory_format=layout)
    optimizer = torch.optim.SGD(net.parameters(), 0.03, 0.9, 0, 5e-4, True, fused=tuned or None)
    labels, weights = torch.randint(CLASSES, (64,), device=DEVICE), torch.rand(128, device=DEVICE)
    if mode == "usual":
        loader = torch.utils.data.DataLoader(
            PillowBatches(),
            batch_size=None,
            num_workers=min(12, os.cpu_count()),
            pin_memory=DEVICE == "cuda",
            multiprocessing_context="spawn",  # a fork of JAX's threads can deadlock
        )
        batches = ({k: x.to(DEVICE, non_blocking=True) for k, x in b.items()} for b in loader)
    else:
        ready = {
            k: torch.rand(n, 3, 32, 32).to(DEVICE, memory_format=layout) for k, n in SIZES.items()
        }
        batches = itertools.repeat(ready)

    def loss(views):
        return sum(paf_reference.loss(net, views, labels, weights).values())

    loss = torch.compile(loss, mode="max-autotune-no-cudagraphs") if tuned else loss

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=tuned or mode == "autocast"):
            value = loss(next(batches))
        value.backward()
        optimizer.step()

    advance = as_cuda_graph(step) if tuned and DEVICE == "cuda" else step
    count = 50 if DEVICE == "cuda" else 1

    def run(step=step):  # a graph does not keep the step's tensors alive
        for _ in range(count):
            advance()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return count

    run()
    return run


def as_cuda_graph(step):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--backbone", nargs="+", default=["small", "wrn-28-2"])
    parser.add_argument(
        "--torch", nargs="+", default=["eager"], choices=["eager", "autocast", "usual", "tuned"]
    )
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    runtime.prepare()  # the allocator settings serve both sides
    for backbone in args.backbone:
        task = random_task(backbone, pool=2000)
        began = time.perf_counter()
        runners = {"jaxossl": next(Rehearsal(task, Paf().stages(task)[1:]).runners())}
        ready = {"jaxossl": time.perf_counter()}
        for mode in args.torch:
            runners[mode] = torch_runner(backbone, mode)
            ready[mode] = time.perf_counter()
        ms = median_milliseconds(runners, at_least=1.0)
        ratios = {mode: round(ms[mode] / ms["jaxossl"], 2) for mode in args.torch}
        about = {
            "backbone": backbone,
            "device": runtime.describe_devices(),
            "jax": jax.__version__,
            "onednn": runtime.has_onednn(),
            "torch": torch.__version__,
            "start_up_s": dict(zip(ready, np.diff([began, *ready.values()]).round(), strict=True)),
        }
        print(json.dumps(about | {"ms_per_step": ms, "times_as_fast_as": ratios}), flush=True)


if __name__ == "__main__":
    main()
