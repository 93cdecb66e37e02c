"""A run's split: the list that it keeps, or the images themselves."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxossl.data import Protocol, Source, Split, save_split
from jaxossl.data.stores import FileStore
from jaxossl.errors import InputError
from jaxossl.runs.config import Config
from jaxossl.runs.files import SPLIT
from jaxossl.runs.inputs import file_digest
from jaxossl.runs.models import load_predictor
from jaxossl.runs.pipeline import open_split
from jaxossl.runs.record import RECORD, read_record


def export_split(run: Path, path: Path, **sources: Any) -> None:
    """`sources` are the run's `data`, or its `labeled`, `unlabeled` and `test`, where needed."""
    record = read_record(run)
    if not (run / SPLIT).is_file():
        raise InputError(f"{run} has no {SPLIT}. Only a run of `jaxossl train` has a split.")
    if path.suffix.lower() != ".npz":
        shutil.copyfile(run / SPLIT, path)
        return

    format = load_predictor(run).format
    protocol = record["protocol"] and Protocol(**record["protocol"])
    if protocol:  # the list finds the images in any copy of the data
        protocol = replace(protocol, split_file=str(run / SPLIT))
    if protocol or any(value is not None for value in sources.values()):
        split = open_split(Config(protocol=protocol, seed=record["seed"]), **sources)
    else:
        split = _listed_files(run / SPLIT)

    by_files = record["frozen"] and format is not None  # such a run never kept the pixels
    for part in ("labeled", "pool", "test"):
        source = getattr(split, part)
        digest = file_digest(source) if by_files or source is None else source.load(format).digest()
        if digest != record[RECORD]["split"][part]:
            raise InputError(
                f"The {part} images or their labels are not those that {run} was trained with. "
                "Give the run's data with --data, or with --labeled, --unlabeled and --test."
            )
    save_split(split, path, format)


def _listed_files(path: Path) -> Split:
    listing = json.loads(path.read_bytes())

    def source(part: str) -> Source:
        files = [entry.get("file") for entry in listing[part]]
        if lost := [file for file in files if file is None or not Path(file).is_file()]:
            cause = f"{lost[0]} is gone" if lost[0] else f"its {part} images came from an array"
            raise InputError(
                f"Cannot find the images of {path.parent}: {cause}. Give the --labeled, "
                "--unlabeled and --test that it was trained with."
            )
        labels = None if part == "pool" else np.array([e["label"] for e in listing[part]], str)
        return Source.of(FileStore(files), labels)

    labeled, pool = source("labeled"), source("pool")
    test = source("test") if "test" in listing else None
    return Split.of(listing["classes"], labeled, pool, test)
