"""The weights, images and batches that both sides get."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jaxossl.exchange.names import Renames, Weights, from_torch
from jaxossl.models.backbones import build_backbone
from jaxossl.models.network import Model, Network
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Stage

CLASSES, LABELED, POOL, STEPS = 4, 16, 48, 20
VALUES, GRADIENTS = 1e-4, 1e-3  # the tolerances
Comparison = tuple[str, Any, Any, float | None]  # the quantity, ours, the reference's, a tolerance


def tensor(images: Any) -> Tensor:
    """Images with their channels before their height and width."""
    return torch.tensor(np.asarray(images)).movedim(-1, -3).contiguous()


def arrays(net: nn.Module) -> Weights:
    return {key: value.numpy() for key, value in net.state_dict().items()}


@dataclass
class Bench:
    """The sizes of a check, and its images: a coarse pattern for each class, under noise."""

    depth: int
    width: int
    teacher_width: int
    side: int
    batch_size: int
    float64: bool
    seed: int

    def __post_init__(self) -> None:
        side, self.rng = self.side, np.random.default_rng(self.seed)
        truth, cells = np.arange(LABELED + POOL) % CLASSES, np.arange(side) * 4 // side
        patterns = self.rng.random((CLASSES, 4, 4, 3))[truth]
        coarse = (patterns + self.rng.random(patterns.shape))[:, cells][:, :, cells]
        pixels = (110 * coarse + 35 * self.rng.random(coarse.shape)).astype(np.uint8)
        self.pixels, self.images = pixels, pixels / np.float32(255)
        self.task = Task(
            take=pixels.__getitem__,
            labels=np.where(np.arange(len(truth)) < LABELED, truth, -1),
            classes=CLASSES,
            backbone=build_backbone(f"wrn-{self.depth}-{self.width}"),
        )

    def randomise(self, net: nn.Module) -> nn.Module:
        """He-normal kernels, and BatchNorm off its initial values with statistics that fit."""
        for module in net.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
            elif isinstance(module, nn.BatchNorm2d):
                nn.init.uniform_(module.weight, 0.8, 1.2)
                nn.init.normal_(module.bias, std=0.1)
                module.momentum = 1.0
        with torch.no_grad():
            net.train()(tensor(self.images))
        return net.eval()

    def model(self, net: nn.Module, network: Network, renames: Renames, **scaling: Any) -> Model:
        """Our `network` with the weights of `net`, read as `jaxossl import` reads them."""
        variables, _ = from_torch(arrays(net), network, self.task.image_shape, renames, "the check")
        constants = {name: np.asarray(value, np.float32) for name, value in scaling.items()}
        return Model(
            network, variables | ({"constants": {"scaling": constants}} if scaling else {})
        )

    def begin(self, stage: Stage, model: Model, **finished: Model) -> Round:
        """The run before the stage's first step."""
        task = self.task
        run = Round(
            task=task,
            model=model,
            finished=finished,
            memory=task.first_memory(),
            archive={},
            index=0,
            progress=0.0,
            sample=task.pool,
            rng=self.rng,
        )
        for hook in filter(None, (stage.begin, stage.refresh)):
            hook(run)
        return run

    def batches(self, stage: Stage, memory: Memory) -> list[tuple[tuple, dict[str, np.ndarray]]]:
        """Each step's rows and views. A view is a shift and noise, so no augmentation differs."""

        def view(rows: np.ndarray) -> np.ndarray:
            moved = np.roll(self.images[rows], self.rng.integers(-1, 2, 2), axis=(1, 2))
            return (moved + self.rng.normal(0, 0.05, moved.shape)).astype(np.float32)

        def batch() -> tuple[tuple, dict[str, np.ndarray]]:
            streams = stage.streams
            rows = tuple(self.rng.choice(np.flatnonzero(memory[s.source]), s.size) for s in streams)
            pairs = zip(streams, rows, strict=True)
            return rows, {name: view(drawn) for stream, drawn in pairs for name in stream.views}

        return [batch() for _ in range(STEPS)]
