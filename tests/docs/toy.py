"""The files that the manual's examples name, at a toy size."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxossl.data import ImageFormat
from jaxossl.models.small import SmallNet
from jaxossl.models.wideresnet import WideResNet
from tests.exchange import made
from tests.helpers import shapes
from tests.pretrained.tiny import write_dinov2

CLASSES = ("bird", "cat", "deer", "dog", "frog", "horse")


def photos(folder, classes, count):
    """Large enough to count as photos, so that a default run takes the frozen path."""
    for label in range(classes):
        (subfolder := folder / f"class-{label}").mkdir(parents=True)
        for number, image in enumerate(shapes([label] * count, seed=count + label, side=100)):
            Image.fromarray(image[..., 0]).save(subfolder / f"{number}.png")


def data_set(file, channels):
    labels = np.arange(400) % 10
    images = shapes(labels).repeat(channels, axis=-1)
    train, test = slice(40, None), slice(40)
    np.savez(
        file, x_train=images[train], y_train=labels[train], x_test=images[test], y_test=labels[test]
    )


def write_data():
    photos(Path("labeled"), classes=6, count=4)
    photos(Path("pool"), classes=8, count=5)
    photos(Path("test"), classes=8, count=2)
    photos(Path("new-photos"), classes=2, count=1)
    data_set("mnist.npz", channels=1)
    data_set("cifar10.npz", channels=3)
    # A folder of this name is read in place of the download.
    Path("facebook").mkdir()
    write_dinov2(Path("facebook/dinov2-small"))


def run_folder(path):
    path.parent.mkdir(exist_ok=True)
    made.run_folder(path, made.predictor(SmallNet(8)))
