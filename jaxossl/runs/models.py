"""The predictor's file in a run folder."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from jaxossl import storage
from jaxossl.errors import InputError
from jaxossl.models.network import Model
from jaxossl.models.portable import portable_detector, portable_network
from jaxossl.predictor import Predictor
from jaxossl.runs.folder import MODEL
from jaxossl.runs.record import read_record

UNCALIBRATED = "uncalibrated"  # begins the source of a cutoff that no known images vouch for
NO_CLASSIFIER = "This teacher has no classifier. Import it again with --labeled IMAGES."


class FeaturesOnly(Predictor):
    """A teacher that was imported without labeled images."""

    def logits(self, images: Any) -> NoReturn:
        raise InputError(NO_CLASSIFIER)

    def _decode(self, source: Any) -> NoReturn:
        raise InputError(NO_CLASSIFIER)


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
    predictor = storage.load(folder / MODEL)
    if not isinstance(predictor, Predictor):
        raise InputError(f"{folder / MODEL} holds no model. Restore it from a copy.")
    if not predictor.classes:
        return FeaturesOnly(**vars(predictor))
    if predictor.cutoff.source.startswith(UNCALIBRATED):
        logging.getLogger("jaxossl").warning(
            f"The cutoff of {folder} is {predictor.cutoff.source}. To make it keep 95% of known "
            "images, import the checkpoint with --labeled IMAGES."
        )
    return predictor
