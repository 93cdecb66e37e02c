"""TensorFlow Datasets: downloaded and prepared on first use, then read without TensorFlow."""

import contextlib
import importlib
import io
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

import filelock
import numpy as np

from jaxossl import process
from jaxossl.data import lsun
from jaxossl.data.cache import file_stamp, short_hash
from jaxossl.data.labels import label_names
from jaxossl.data.source import Source
from jaxossl.data.stores import EncodedStore, Rows
from jaxossl.errors import InputError, cause
from jaxossl.paths import cache_folder

log = logging.getLogger("jaxossl")
_INSTEAD = "Or give your own copy of the data, as a folder or an .npz."
_EXTRA = 'In the jaxossl checkout, run: pip install ".[tfds]"'
# What a builder imports only after its download: the module, and how to get it.
_BUILDER_NEEDS = {
    "lsun": ("lmdb", _EXTRA),
    "caltech_birds2011": ("cv2", "Run: pip install opencv-python-headless"),
}


def open_tfds(spec: str, labeled: bool) -> Source:
    # A name may end in a version and a split in a slice, each with a colon of its own.
    parts = re.fullmatch(r"tfds:([^:]+(?::[0-9][0-9.*]*)?):(.+)", spec)
    if parts is None:
        raise InputError(f"{spec!r} lacks a name or a split. Write it like tfds:cifar10:train.")
    store = TfdsStore(parts[1], parts[2])
    return Source.of(store, store.labels() if labeled else None)


def data_folder() -> str:
    return os.environ.get("TFDS_DATA_DIR") or str(cache_folder("tfds"))


def prepared_builder(name: str) -> Any:
    """The data set's builder, in the one file format that can be read row by row."""
    # TFDS itself would miss this only once it had downloaded and converted everything.
    _require(
        "array_record.python.array_record_module",
        f"Reading {name} from TFDS",
        "On Linux or Apple silicon, run: pip install array_record\nIt has no build for Windows.",
    )
    import tensorflow_datasets as tfds

    from jaxossl.data.tiny_imagenet import TinyImagenet  # importing it registers it

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # the copies there are TFRecord files
    try:
        builder = tfds.builder(name, data_dir=data_folder(), file_format="array_record")
    except (tfds.core.DatasetNotFoundError, ValueError, AssertionError) as error:
        raise InputError(
            f"TFDS cannot open {name!r} in {data_folder()} ({cause(error)}). Check the name in "
            "the TFDS catalog. If it was prepared there as TFRecord, unset TFDS_DATA_DIR."
        ) from error
    with filelock.FileLock(cache_folder("tfds") / f"{builder.name}.lock"):
        if not (builder.data_path / "dataset_info.json").exists():
            _prepare(builder, needs_tensorflow=not isinstance(builder, TinyImagenet))
    return tfds.builder_from_directory(builder.data_dir)


def _require(module: str, purpose: str, remedy: str) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:  # one that is built for another NumPy or system raises many types
        package = module.partition(".")[0]
        raise InputError(
            f"{purpose} needs {package}, which cannot be imported ({cause(error)}). "
            f"{remedy}\n{_INSTEAD}"
        ) from error


def _prepare(builder: Any, needs_tensorflow: bool) -> None:
    purpose = f"Preparing {builder.name} for the first time"
    if builder.name in _BUILDER_NEEDS:
        module, remedy = _BUILDER_NEEDS[builder.name]
        _require(module, purpose, remedy)
    if needs_tensorflow:
        tf = _require("tensorflow", purpose, _EXTRA)
        tf.config.set_visible_devices([], "GPU")  # it would take the memory that JAX needs
    if builder.name == "lsun":
        builder._generate_examples = lsun.examples
    log.info(f"Downloading and preparing {builder.name} in {data_folder()}. This happens once.")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare()
    except Exception as error:  # network, checksum, disk or a builder's own extra package
        raise InputError(
            f"Could not download and prepare {builder.name} ({cause(error)}). "
            f"Put that right and run the command again. {_INSTEAD}"
        ) from error


class TfdsStore(EncodedStore):
    """One split. Records are parsed one by one, so only the images that are used get decoded."""

    encoded = True

    @process.root_logger_kept()
    def __init__(self, dataset: str, split: str) -> None:
        import tensorflow_datasets as tfds

        self.name = f"tfds:{dataset}:{split}"
        builder = prepared_builder(dataset)
        self._features = dict(builder.info.features.items())
        if not isinstance(self._features.get("image"), tfds.features.Image):
            raise InputError(f"{self.name} has no feature named image. Choose an image data set.")
        try:
            self._records = builder.as_data_source(
                split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
            )
            self._length = len(self._records)
        except (KeyError, ValueError, AssertionError) as error:
            splits = ", ".join(builder.info.splits)
            raise InputError(f"{dataset} has no split {split!r}. Choose from: {splits}.") from error
        self._stamp = file_stamp(f"{builder.data_dir}/dataset_info.json")
        self._reading = threading.Lock()

    def __len__(self) -> int:
        return self._length

    def _column(self, key: str, rows: Rows) -> Iterator[Any]:
        """One feature of each record, undecoded. TFDS's own way to do that imports TensorFlow."""
        from tensorflow_datasets.proto import tf_example_pb2

        for start in range(0, len(rows), 256):
            with self._reading:
                records = self._records.__getitems__(list(rows[start : start + 256]))
            for record in records:
                feature = tf_example_pb2.Example.FromString(record).features.feature[key]
                yield (feature.bytes_list.value or feature.int64_list.value)[0]

    @property
    def class_names(self) -> list[str]:
        if not hasattr(self._features.get("label"), "names"):
            raise InputError(f"{self.name} has no class labels. Use it as unlabeled images.")
        return list(self._features["label"].names)

    def labels(self) -> np.ndarray:
        names = self.class_names
        ids = np.array(list(self._column("label", range(len(self)))), int)
        return label_names(ids, len(self), self.name, names)

    def file(self, row: int) -> io.BytesIO:
        return io.BytesIO(next(self._column("image", [int(row)])))

    def content_keys(self, rows: Rows) -> list[str]:
        return [short_hash(encoded) for encoded in self._column("image", rows)]

    def stamps(self, rows: Rows) -> list[str]:
        prefix = short_hash(f"{self._stamp} {self.name}".encode())
        return [f"{prefix} {row}" for row in rows]
