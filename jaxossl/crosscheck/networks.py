"""The networks in plain PyTorch, under the key names of the code bases that use them.

This file imports nothing from jaxossl, so it can be copied. Images are (batch, channels, h, w).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, variant: str) -> None:
        super().__init__()
        bias, eps = variant == "C", 1e-3 if variant == "C" else 1e-5
        self.bn1, self.bn2 = nn.BatchNorm2d(inputs, eps), nn.BatchNorm2d(outputs, eps)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=bias)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=bias)
        self.convShortcut = None
        if inputs != outputs:
            self.convShortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=bias)
        self.relu = nn.LeakyReLU(0.1)
        self.discards_bn1 = variant in "AB" and stride == 2

    def forward(self, x: Tensor) -> Tensor:
        read = x if self.discards_bn1 else self.relu(self.bn1(x))
        branch = self.conv2(self.relu(self.bn2(self.conv1(read))))
        return branch + (x if self.convShortcut is None else self.convShortcut(read))


class WideGroup(nn.Module):
    def __init__(self, blocks: int, inputs: int, outputs: int, stride: int, variant: str) -> None:
        super().__init__()
        rest = (WideBlock(outputs, outputs, 1, variant) for _ in range(blocks - 1))
        self.layer = nn.Sequential(WideBlock(inputs, outputs, stride, variant), *rest)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


class WideResNet(nn.Module):
    """Variants: A is OpenMatch's and T2T's, B is USB's, C is IOMatch's, D is DS3L's and WAD's."""

    def __init__(
        self, classes: int, depth: int = 28, width: int = 2, variant: str = "D", channels: int = 3
    ) -> None:
        super().__init__()
        blocks, usb = (depth - 4) // 6, variant in "BC"
        self.conv1 = nn.Conv2d(channels, 16, 3, padding=1, bias=usb)
        self.block1 = WideGroup(blocks, 16, 16 * width, 1, variant)
        self.block2 = WideGroup(blocks, 16 * width, 32 * width, 2, variant)
        self.block3 = WideGroup(blocks, 32 * width, 64 * width, 2, variant)
        self.bn1, self.relu = nn.BatchNorm2d(64 * width, 1e-3 if usb else 1e-5), nn.LeakyReLU(0.1)
        self.head_name = "classifier" if variant == "B" else "fc"
        self.add_module(self.head_name, nn.Linear(64 * width, classes))

    def features(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.relu(self.bn1(x)).mean(dim=(2, 3))

    def classify(self, features: Tensor) -> Tensor:
        return self.get_submodule(self.head_name)(features)

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.features(x))


def two_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class TeacherBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.shortcut, self.relu = nn.Sequential(), nn.ReLU()
        if stride > 1:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(branch + self.shortcut(x))


class Teacher(nn.Module):
    """WAD's ResNet-18, from images in [0, 1] to embeddings of length 1."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(TeacherBlock(inputs, outputs), TeacherBlock(outputs, outputs))

        self.conv1, self.bn1 = nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.layer1, self.layer2 = stage(width, width), stage(width, 2 * width)
        self.layer3, self.layer4 = stage(2 * width, 4 * width), stage(4 * width, 8 * width)
        self.simclr_layer, self.relu = two_layers(8 * width, 8 * width, 128), nn.ReLU()

    def features(self, images: Tensor) -> Tensor:
        x = self.relu(self.bn1(self.conv1((images - 0.5) / 0.5)))
        return self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean(dim=(2, 3))

    def forward(self, images: Tensor) -> Tensor:
        return functional.normalize(self.simclr_layer(self.features(images)))


class SmallNet(nn.Module):
    """jaxossl's `small` backbone for images of side `size`, with its classifier."""

    def __init__(self, classes: int, size: int, width: int = 32, channels: int = 3) -> None:
        super().__init__()
        kernel, stride = (5, 2) if size > 16 else (3, 1)
        self.add_layer("0", channels, width, kernel, stride)
        self.groups, side, inputs = 0, -(-size // stride), width
        while self.groups < 2 or side > 4:
            self.groups += 1
            outputs = 2 * width if self.groups == 1 else 4 * width
            self.add_layer(f"{self.groups}a", inputs, outputs, 3, 2)
            self.add_layer(f"{self.groups}b", outputs, outputs, 3, 1)
            side, inputs = -(-side // 2), outputs
        self.fc = nn.Linear(inputs, classes)

    def add_layer(self, name: str, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.add_module(f"conv{name}", convolution)
        self.add_module(f"bn{name}", nn.BatchNorm2d(outputs))

    def layer(self, name: str, x: Tensor) -> Tensor:
        return torch.relu(self.get_submodule(f"bn{name}")(self.get_submodule(f"conv{name}")(x)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer("0", x)
        for group in range(1, self.groups + 1):
            x = self.layer(f"{group}a", x)
            x = x + self.layer(f"{group}b", x)
        return self.fc(x.mean(dim=(2, 3)))
