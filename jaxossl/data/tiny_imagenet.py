"""Tiny ImageNet (Le and Yang, 2015), which TFDS lacks. Preparing it needs no TensorFlow."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

import tensorflow_datasets as tfds

URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
_ROOT = "tiny-imagenet-200"


class TinyImagenet(tfds.core.GeneratorBasedBuilder):
    """200 classes of 64 x 64 images. Class ids follow the sorted WordNet ids."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> Any:
        features = {
            "image": tfds.features.Image(encoding_format="jpeg"),
            "label": tfds.features.ClassLabel(num_classes=200),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        path = str(dl_manager.download(URL))  # read in place: TFDS extracts with TensorFlow
        with zipfile.ZipFile(path) as archive:
            names = sorted(archive.read(f"{_ROOT}/wnids.txt").decode().split())
            annotations = archive.read(f"{_ROOT}/val/val_annotations.txt").decode().splitlines()
            train = {
                member: member.split("/")[2]
                for member in archive.namelist()
                if member.startswith(f"{_ROOT}/train/") and member.endswith(".JPEG")
            }
        self.info.features["label"].names = names
        rows = (line.split("\t") for line in annotations)
        validation = {f"{_ROOT}/val/images/{file}": name for file, name, *_ in rows}
        # The archive's test images have no labels.
        return {
            "train": self._generate_examples(path, train),
            "validation": self._generate_examples(path, validation),
        }

    def _generate_examples(self, path: str, labels: dict[str, str]) -> Iterator[tuple[str, Any]]:
        with zipfile.ZipFile(path) as archive:
            for member, label in labels.items():
                yield member, {"image": io.BytesIO(archive.read(member)), "label": label}
