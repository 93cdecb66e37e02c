"""Times a round's scan of a pool by WRN-28-2 beside PyTorch, which is compiled on a GPU.

Both sides start from uint8 images on the device and end with features and logits on the host.
"""

import argparse
import json
import os
import statistics
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU too

import numpy as np
import torch
from common import KNOWN, images_of, random_task

from jaxossl import runtime
from jaxossl.crosscheck.networks import WideResNet
from jaxossl.methods import Round
from jaxossl.methods.supervised import Supervised
from jaxossl.models.network import Model
from jaxossl.training.weights import network_of, starting_variables

GPU = torch.cuda.is_available()


def ours(size):
    runtime.prepare()
    task = random_task("wrn-28-2", size)
    (stage,) = Supervised().stages(task)
    model = Model(network_of(stage, task), starting_variables(stage, task, 0, None))
    idle = {"finished": {}, "memory": {}, "archive": {}, "index": 0, "progress": 0.0}
    run = Round(task=task, model=model, sample=task.pool, rng=np.random.default_rng(0), **idle)
    return lambda: run.scan(task.pool)


def theirs(size):
    device = "cuda" if GPU else "cpu"
    net = WideResNet(KNOWN).to(device, memory_format=torch.channels_last).eval()
    pool = torch.from_numpy(images_of([0] * size)).to(device).permute(0, 3, 1, 2)

    def outputs(images):
        features = net.features((images / 255 - 0.5) / 0.25)
        return torch.cat([features, net.classify(features)], dim=1).float()

    outputs = torch.compile(outputs) if GPU else outputs

    @torch.no_grad()
    def scan():
        with torch.autocast(device, torch.bfloat16, enabled=GPU):
            return torch.cat([outputs(tile) for tile in pool.split(2048 if GPU else 64)]).cpu()

    return scan


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rehearse", action="store_true", help="a tiny pool")
    size = 128 if parser.parse_args().rehearse else 20_480 if GPU else 1024
    scans = {"jaxossl": ours(size), "torch": theirs(size)}
    turns = [{name: seconds(scan) for name, scan in scans.items()} for _ in range(4)][1:]
    speed = {name: round(size / statistics.median(t[name] for t in turns)) for name in scans}
    print(json.dumps({"device": runtime.describe_devices(), "images_per_s": speed}))


if __name__ == "__main__":
    main()
