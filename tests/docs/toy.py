"""The files that the manual's examples name, at a toy size."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import jaxossl
from jaxossl.models import SmallNet
from tests.exchange import made
from tests.helpers import shapes
from tests.pretrained.tiny import write_dinov2

CLASSES = ("bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def photos(folder, classes, count):
    """Large enough to count as photos, so that a default run takes the frozen path."""
    for label in range(classes):
        (subfolder := folder / CLASSES[label]).mkdir(parents=True)
        for number, image in enumerate(shapes([label] * count, seed=count + label, side=100)):
            Image.fromarray(image[..., 0]).save(subfolder / f"{number}.png")


def data_set(file):
    labels = np.arange(400) % 10
    images = shapes(labels).repeat(3, axis=-1)
    train, test = slice(40, None), slice(40)
    np.savez(
        file, x_train=images[train], y_train=labels[train], x_test=images[test], y_test=labels[test]
    )


def write_data():
    photos(Path("labeled"), classes=6, count=4)
    photos(Path("pool"), classes=8, count=5)
    photos(Path("test"), classes=8, count=2)
    photos(Path("new-photos"), classes=2, count=1)
    data_set("mnist.npz")
    data_set("cifar10.npz")
    # A folder of this name is read in place of the download.
    Path("facebook").mkdir()
    write_dinov2(Path("facebook/dinov2-small"))


def run_folder(path):
    path.parent.mkdir(exist_ok=True)
    made.run_folder(path, made.predictor(SmallNet(8)))


def trained_run(path):
    settings = {"method": "supervised", "backbone": "small-8", "image_size": 8, "steps": 1}
    jaxossl.fit("labeled", "pool", out=path, **settings)


def checkpoint(path):
    torch = pytest.importorskip("torch")
    from jaxossl.crosscheck import networks

    torch.manual_seed(0)
    is_teacher = path.suffix == ".model"
    network = networks.Teacher(width=4) if is_teacher else networks.WideResNet(6, 10, 1, "A")
    torch.save(network.state_dict(), path)


def torchvision():
    """Its CIFAR-10, with no download, and in another order than ours."""
    data = SimpleNamespace(data=np.load("cifar10.npz")["x_train"][::-1])
    return SimpleNamespace(datasets=SimpleNamespace(CIFAR10=lambda root, download: data))


# What a page takes for granted, beside the data.
GIVEN = {
    "export.md": {"runs/mine": trained_run},
    "calibration.md": {"runs/mine": trained_run},
    "theory.md": {"runs/birds": run_folder},
    "pytorch.md": {"model_best.pth.tar": checkpoint, "last.model": checkpoint},
}
