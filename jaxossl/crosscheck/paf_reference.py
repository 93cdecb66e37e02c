"""PAF's filter and its second-stage step in plain PyTorch. It shares nothing with our JAX code."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from jaxossl.crosscheck.networks import WideResNet, two_layers

THRESHOLD, TEMPERATURE, RATE, WEIGHT_DECAY = 0.8, 0.4, 0.03, 5e-4
MEAN, STD = 0.5, 0.25


class PafNet(WideResNet):
    """The network with its heads for consistency and rotation, on images in [0, 1]."""

    def __init__(self, classes: int, depth: int, width: int) -> None:
        super().__init__(classes, depth, width)
        self.projection = two_layers(64 * width, 128, 128)
        self.turn = two_layers(64 * width, 128, 4)

    def features(self, x: Tensor) -> Tensor:
        return super().features((x - MEAN) / STD)


def instability(net: PafNet, images: Tensor, views: Tensor) -> Tensor:
    """R(x), for perturbed `views` of shape (K, batch, channels, h, w)."""
    h = net.projection(net.features(images))
    total = sum(((h - net.projection(net.features(view))) ** 2).sum(dim=1) for view in views)
    return total / (len(views) * h.shape[1])


def otsu(scores: Tensor) -> float:
    """Try every cut of a 256-bin histogram, and keep the largest variance between the sides."""
    counts, edges = torch.histogram(scores.double(), 256)
    centres, best, threshold = (edges[1:] + edges[:-1]) / 2, 0.0, math.nan
    for cut in range(1, 256):
        low, high = counts[:cut].sum(), counts[cut:].sum()
        gap = counts[:cut] @ centres[:cut] / low - counts[cut:] @ centres[cut:] / high
        if (between := float(low * high * gap**2)) > best * (1 + 1e-12):
            best, threshold = between, float(centres[cut - 1])
    return threshold


def filter_pool(r: Tensor) -> tuple[Tensor, Tensor]:
    """Which images are kept at γ = 1, and each one's weight."""
    return r < otsu(r), 1 - (r - r.min()) / (r.max() - r.min())


def loss(
    net: PafNet, views: Mapping[str, Tensor], labels: Tensor, weights: Tensor
) -> dict[str, Tensor]:
    """All views pass together, so they share BatchNorm's statistics."""
    turned = torch.cat([views["upright"].rot90(quarters, (2, 3)) for quarters in range(4)])
    turns = torch.arange(4, device=labels.device).repeat_interleave(len(views["upright"]))
    inputs = [views["first"], views["second"], turned, views["weak"], views["strong"]]
    features = net.features(torch.cat(inputs)).split([len(x) for x in inputs])
    first, second, rotated, weak, strong = features

    guess = net.classify(weak).detach()
    is_confident = guess.softmax(dim=1).amax(dim=1) >= THRESHOLD
    divergence = functional.kl_div(
        net.classify(strong).log_softmax(dim=1),
        (guess / TEMPERATURE).softmax(dim=1),
        reduction="none",
    ).sum(dim=1)
    return {
        "supervised": functional.cross_entropy(net.classify(first), labels),
        "consistency": functional.mse_loss(net.projection(first), net.projection(second)),
        "rotation": functional.cross_entropy(net.turn(rotated), turns),
        "pseudo_label": (weights * is_confident * divergence).mean(),
    }


def updates(net: nn.Module, steps: int) -> Iterable[torch.optim.Optimizer]:
    """The optimiser at each step: Nesterov SGD, with no decay of biases or BatchNorm."""
    decayed: list[Tensor] = []
    spared: list[Tensor] = []
    for name, parameter in net.named_parameters():
        (spared if "bn" in name or "bias" in name else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": WEIGHT_DECAY}, {"params": spared}]
    optimizer = torch.optim.SGD(groups, RATE, momentum=0.9, nesterov=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    while True:
        yield optimizer
        schedule.step()
