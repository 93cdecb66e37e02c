"""TFDS's own MNIST builder, run with no network on look-alike archives. Needs TensorFlow."""

import gzip

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits


def prepare_stock_mnist(tmp_path, monkeypatch, train=600, test=200):
    """Make "tfds:mnist:train" and `dataset: mnist` read scikit-learn's digits, at 28 x 28.

    It sets TFDS_DATA_DIR for the test and its subprocesses, and returns
    {"train": (images, labels), "test": (images, labels)} in the order before TFDS shuffles.
    """
    from tensorflow_datasets.image_classification import mnist

    from jaxossl.data.tfds import prepared_builder

    digits = load_digits()
    small = (digits.images[: train + test] * 255 / 16).astype(np.uint8)
    images = np.stack([Image.fromarray(image).resize((28, 28)) for image in small])[..., None]
    labels = digits.target[: train + test].astype(np.uint8)
    parts = {"train": (images[:train], labels[:train]), "test": (images[train:], labels[train:])}

    mirror = tmp_path / "mnist-mirror"
    mirror.mkdir()
    for prefix, (x, y) in zip(("train", "t10k"), parts.values(), strict=True):
        for name, header, array in (("images-idx3", 16, x), ("labels-idx1", 8, y)):
            content = gzip.compress(bytes(header) + array.tobytes())
            (mirror / f"{prefix}-{name}-ubyte.gz").write_bytes(content)

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(mnist.MNIST, "URL", f"{mirror}/")
    monkeypatch.setattr(mnist, "_TRAIN_EXAMPLES", train)
    monkeypatch.setattr(mnist, "_TEST_EXAMPLES", test)
    prepared_builder("mnist")
    return parts
