"""The predictor's file in a run folder."""

from dataclasses import replace
from pathlib import Path

from jaxossl import storage
from jaxossl.errors import InputError
from jaxossl.models.network import Model
from jaxossl.models.portable import portable_detector, portable_network
from jaxossl.predictor import Predictor
from jaxossl.runs.folder import MODEL, read_record


def save_predictor(predictor: Predictor, folder: Path) -> None:
    """The user's own modules and detector are stored as programs, so loading needs no source."""
    model, shape = predictor.model, predictor.input_shape
    detector = portable_detector(predictor.detector, model, shape)
    model = Model(portable_network(model.network, model.variables, shape), model.variables)
    storage.save(replace(predictor, model=model, detector=detector), folder / MODEL)


def load_predictor(folder: Path) -> Predictor:
    read_record(folder)
    if not (folder / MODEL).exists():
        raise InputError(f"The run in {folder} has no model yet. Repeat its command to finish it.")
    return storage.load(folder / MODEL)
