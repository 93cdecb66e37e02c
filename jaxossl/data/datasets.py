"""The data set under a protocol: its training and test images, and which classes are known."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxossl.data.arrays import read_npz
from jaxossl.data.folders import open_folder
from jaxossl.data.labels import UNKNOWN, clean_name, label_names, names_of_classes, natural_order
from jaxossl.data.opening import open_source
from jaxossl.data.protocol import Protocol
from jaxossl.data.source import Source, concatenate
from jaxossl.data.stores import NoiseStore, array_store
from jaxossl.data.tfds import TfdsStore
from jaxossl.errors import InputError, unknown_name

_NPZ_KEYS = ("x_train", "y_train", "x_test", "y_test")
_LAYOUT = f"an .npz with {', '.join(_NPZ_KEYS)}, or a folder with train/ and test/"


@dataclass(frozen=True)
class Dataset:
    """Labeled images.

    Attributes:
        names: Each class id's name.
        ids_are_given: False where the ids are only the order of sorted folder names.
    """

    train: Source
    test: Source
    names: dict[int, str]
    ids_are_given: bool = True


def open_dataset(protocol: Protocol, data: Path | None) -> Dataset:
    if data is None:
        if protocol.dataset is None:
            raise InputError(f"There is no data. Set protocol.dataset, or give --data: {_LAYOUT}.")
        train = TfdsStore(protocol.dataset, "train")
        test = TfdsStore(protocol.dataset, protocol.test_split)
        sources = [Source.of(store, store.labels()) for store in (train, test)]
        return Dataset(sources[0], sources[1], dict(enumerate(train.class_names)))
    if not data.exists():
        raise InputError(f"{data} does not exist. Give {_LAYOUT}.")
    return _open_folders(data) if data.is_dir() else _open_npz(data)


def _open_npz(path: Path) -> Dataset:
    arrays = read_npz(path, (*_NPZ_KEYS, "class_names"))
    if missing := [key for key in _NPZ_KEYS if key not in arrays]:
        raise InputError(f"{path} has no array named {missing[0]}. Give {_LAYOUT}.")
    class_names = arrays.get("class_names")
    sources = []
    for part in ("train", "test"):
        store = array_store(arrays[f"x_{part}"], f"{path}[x_{part}]")
        labels = label_names(arrays[f"y_{part}"], len(store), store.name, class_names)
        sources.append(Source.of(store, labels))
    if class_names is None:
        return _with_ids_from_names(*sources)
    return Dataset(sources[0], sources[1], dict(enumerate(names_of_classes(class_names))))


def _open_folders(root: Path) -> Dataset:
    for part in ("train", "test"):
        if not (root / part).is_dir():
            raise InputError(f"{root} has no folder {part}/. Give {_LAYOUT}.")
    return _with_ids_from_names(open_folder(root / "train", True), open_folder(root / "test", True))


def _with_ids_from_names(train: Source, test: Source) -> Dataset:
    assert train.labels is not None
    names = natural_order(set(train.labels.tolist()) - {""})
    if all(name.isdecimal() for name in names):
        return Dataset(train, test, {int(name): name for name in names})
    return Dataset(train, test, dict(enumerate(names)), ids_are_given=False)


def known_classes(protocol: Protocol, dataset: Dataset) -> tuple[str, ...]:
    """The protocol's known classes, under the names that this copy of the data gives them."""
    wanted = protocol.known_classes
    assert wanted is not None
    present = {name.casefold(): name for name in dataset.names.values()}
    official = protocol.class_names
    # Names are safer than ids, so they decide wherever the data uses the official ones.
    by_name = any(name.casefold() in present for name in official)

    def find(entry: int | str) -> str:
        if by_name and isinstance(entry, int) and 0 <= entry < len(official):
            entry = official[entry]
        elif not by_name and entry in official and dataset.ids_are_given:
            entry = official.index(entry)
        if isinstance(entry, int):
            return _name_of_id(entry, protocol, dataset)
        if entry in dataset.names.values():
            return entry
        if name := present.get(clean_name(entry).casefold()):
            return name
        raise unknown_name("class in protocol.known_classes:", entry, present.values())

    entries: Iterable[int | str]
    if isinstance(wanted, int):
        first = 0 if by_name else min(dataset.names, default=0)  # CUB numbers its classes from 1
        entries = range(first, first + wanted)
    else:
        entries = wanted
    classes = [find(entry) for entry in entries]
    if len(set(classes)) < len(classes):
        raise InputError("protocol.known_classes gives a class by both id and name. Remove one.")
    return tuple(natural_order(classes))


def _name_of_id(id: int, protocol: Protocol, dataset: Dataset) -> str:
    count = len(dataset.names)
    if not dataset.ids_are_given and protocol.class_count not in (None, count):
        raise InputError(
            f"The data has {count} classes, not {protocol.class_count}, so their sorted order "
            "does not give the protocol's class ids. Add the missing classes, or set "
            "protocol.known_classes to names."
        )
    if id not in dataset.names:
        raise InputError(
            f"protocol.known_classes needs class id {id}, which is not among the data's {count} "
            "classes. Give the data set that the protocol is for, or change known_classes."
        )
    return dataset.names[id]


def open_unknown_sources(protocol: Protocol, dataset: Dataset) -> Source:
    """The union of the protocol's other sources, all labeled `unknown`."""
    union = concatenate(
        [
            Source.of(NoiseStore(name, dataset.train.native_format()))
            if name in NoiseStore.KINDS
            else open_source(name, labeled=False)
            for name in protocol.unknown_sources
        ]
    )
    return union.with_labels(np.broadcast_to(UNKNOWN, len(union)))
