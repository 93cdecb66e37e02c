"""The predictor's file in a run folder."""

from pathlib import Path

from jaxossl import storage
from jaxossl.errors import InputError
from jaxossl.predictor import Predictor
from jaxossl.runs.folder import MODEL, read_record


def save_predictor(predictor: Predictor, folder: Path) -> None:
    storage.save(predictor, folder / MODEL)


def load_predictor(folder: Path) -> Predictor:
    read_record(folder)
    if not (folder / MODEL).exists():
        raise InputError(f"The run in {folder} has no model yet. Repeat its command to finish it.")
    return storage.load(folder / MODEL)
