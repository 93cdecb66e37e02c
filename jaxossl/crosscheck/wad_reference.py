"""WAD's steps in plain PyTorch. It shares nothing with our JAX code.

It follows the authors' code (RUC-DWBI-ML/research, WAD-master), less the 1e-8 that guards their
logarithm. Augmentation and noise are left to the caller.
"""

import itertools
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from jaxossl.crosscheck.networks import Teacher, WideResNet

TEMPERATURE, EPOCHS, WARM_UP = 0.5, 700, 10
ALPHA, DECAY_ROUNDS = 0.1, 5


def teacher_loss(net: Teacher, views: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """NT-Xent: each view must pick out the other view of its image."""
    z = net(torch.cat([views["first"], views["second"]]))
    similarity = (z @ z.T / TEMPERATURE).fill_diagonal_(-math.inf)
    partner = torch.arange(len(z)).roll(len(z) // 2)
    return {"contrastive": functional.cross_entropy(similarity, partner)}


def teacher_updates(net: nn.Module, steps: int) -> Iterable[torch.optim.Optimizer]:
    """The optimiser at each step. Its rate rises from 0.1 to 1, then falls along a cosine."""
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=1e-6)
    for step in itertools.count():
        epoch = EPOCHS * step / steps
        falling = (1 + math.cos(math.pi * (epoch - WARM_UP) / EPOCHS)) / 2
        optimizer.param_groups[0]["lr"] = 0.1 + 0.09 * epoch if epoch <= WARM_UP else falling
        yield optimizer


def pseudo_labels(pool: Tensor, anchors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each pool embedding's class and weight, from its nearest anchor of every class."""
    nearest = [(pool @ anchors[labels == k].T).amax(dim=1) for k in range(int(labels.max()) + 1)]
    cosines, classes = torch.stack(nearest, dim=1).topk(2)
    p, q = cosines.T
    return classes[:, 0], p * (1 - q / p)


def promoted(logits: Tensor, guesses: Tensor, after_round: int) -> Tensor:
    """The pool rows whose guesses the student fits best."""
    share = ALPHA * (1 - after_round / DECAY_ROUNDS) ** 2
    losses = functional.cross_entropy(logits, guesses, reduction="none")
    return losses.topk(int(share * len(logits)), largest=False).indices


class Student(WideResNet):
    """Variant D behind contrast normalisation and a ZCA fitted to `images`."""

    def __init__(self, classes: int, depth: int, width: int, images: Tensor) -> None:
        super().__init__(classes, depth, width)
        rows = self.contrast(images.double())
        covariance = rows.T.cov(correction=0) + 0.1 * torch.eye(rows.shape[1]).double()
        axes, variances, _ = torch.linalg.svd(covariance)
        self.register_buffer("centre", rows.mean(dim=0).float())
        self.register_buffer("zca", (axes @ variances.rsqrt().diag() @ axes.T).float())

    @staticmethod
    def contrast(images: Tensor) -> Tensor:
        rows = images.flatten(1)
        return 55 * functional.normalize(rows - rows.mean(dim=1, keepdim=True))

    def features(self, x: Tensor) -> Tensor:
        return super().features(((self.contrast(x) - self.centre) @ self.zca).view(x.shape))


def student_loss(
    net: Student, views: Mapping[str, Tensor], labels: Tensor, guesses: Tensor, weights: Tensor
) -> dict[str, Tensor]:
    """Two passes, so labeled and pool images each have their own BatchNorm statistics."""
    supervised = functional.cross_entropy(net(views["labeled"]), labels)
    each = functional.cross_entropy(net(views["pool"]), guesses, reduction="none")
    return {"supervised": supervised, "distillation": (weights * each).mean()}


def student_updates(net: nn.Module, steps: int) -> Iterable[torch.optim.Optimizer]:
    """The optimiser at each step: a new Adam for each round."""
    while True:
        optimizer = torch.optim.Adam(net.parameters(), 5e-4)
        yield from itertools.repeat(optimizer, steps // (DECAY_ROUNDS + 1))
