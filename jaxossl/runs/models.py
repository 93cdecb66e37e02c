"""The model that `fit` and `load` return, and its way into and out of a run folder."""

import json
import logging
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from safetensors import SafetensorError

from jaxossl import storage
from jaxossl.data import ImageSet, Source
from jaxossl.data.tables import parse_table
from jaxossl.errors import InputError
from jaxossl.evaluation.overlap import exact_overlap_notes
from jaxossl.evaluation.scored import typed_columns
from jaxossl.models.network import Model
from jaxossl.models.portable import portable_detector, portable_network
from jaxossl.predictor import Predictor
from jaxossl.review.stored import METRICS, POOL, REPORT
from jaxossl.runs import folder as run_folder
from jaxossl.runs.files import FINGERPRINTS, MODEL, Files, read_files
from jaxossl.runs.record import read_record

UNCALIBRATED = "uncalibrated"  # begins the source of a cutoff that no known images vouch for
NO_CLASSIFIER = "This teacher has no classifier. Import it again with --labeled IMAGES."


@dataclass(frozen=True, eq=False, repr=False)
class TrainedModel(Predictor):
    """A classifier and a detector of unknown images, with the results of the run that made them.

    `jaxossl.fit` and `jaxossl.load` return one. It needs no folder. Its report, which `save` writes
    too, holds thumbnails of the run's images; model.safetensors and exported models hold none.
    """

    _files: Files = field(default_factory=dict)

    @cached_property
    def metrics(self) -> dict[str, Any] | None:
        """What metrics.json holds, such as `metrics["test"]["auroc"]`. None if imported."""
        try:
            return json.loads(self._files.get(METRICS, "null"))
        except ValueError as error:
            raise _damaged(METRICS, error) from error

    @cached_property
    def pool(self) -> dict[str, np.ndarray] | None:
        """The screened pool of pool.csv, in the columns of `predict`. None if imported."""
        if POOL not in self._files:
            return None
        try:
            return typed_columns(parse_table(self._files[POOL].decode("utf-8-sig"), (), POOL))
        except (KeyError, ValueError) as error:
            raise _damaged(POOL, error) from error

    def save(self, folder: str | Path) -> Path:
        """Write the model, its results and its report as a run folder, without checkpoints.

        Args:
            folder: New or empty. Any other is refused, so nothing is ever overwritten.

        Returns:
            The folder, which `jaxossl.load` and every command take as a run.
        """
        from jaxossl.review.results import write_files

        folder = Path(folder).expanduser()
        run_folder.check_new(folder)  # someone else's folder gets not even a lock file
        with run_folder.claim(folder):
            run_folder.check_new(folder)
            try:
                save_predictor(self, folder)
                write_files(folder, self._files)
            except BaseException:  # half a run would block the next try
                for name in (MODEL, REPORT, *self._files):
                    (folder / name).unlink(missing_ok=True)
                raise
        return folder

    def _notes_on_test(self, source: Source, images: ImageSet) -> list[str]:
        if FINGERPRINTS not in self._files:  # imported, or trained by an older version
            return []
        try:
            training = storage.unpack(self._files[FINGERPRINTS])
        except (SafetensorError, KeyError, ValueError) as error:
            raise _damaged(FINGERPRINTS, error) from error
        return exact_overlap_notes(source, images, training)


class FeaturesOnly(TrainedModel):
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
    bare = Predictor(**_fields(predictor))
    storage.save(replace(bare, model=model, detector=detector), folder / MODEL)


def load_model(folder: Path) -> TrainedModel:
    predictor = load_predictor(folder)
    return with_files(predictor, read_files(folder))


def with_files(predictor: Predictor, files: Files) -> TrainedModel:
    cls = TrainedModel if predictor.classes else FeaturesOnly
    return cls(**_fields(predictor), _files=files)


def load_predictor(folder: Path) -> Predictor:
    """The model alone, for callers that need none of the run's results."""
    read_record(folder)
    if not (folder / MODEL).exists():
        raise InputError(f"The run in {folder} has no model yet. Repeat its command to finish it.")
    predictor = storage.load(folder / MODEL)
    if not isinstance(predictor, Predictor):
        raise InputError(f"{folder / MODEL} holds no model. Restore it from a copy.")
    if not predictor.classes:
        return with_files(predictor, {})
    if predictor.cutoff.source.startswith(UNCALIBRATED):
        logging.getLogger("jaxossl").warning(
            f"The cutoff of {folder} is {predictor.cutoff.source}. To make it keep 95% of known "
            "images, import the checkpoint with --labeled IMAGES."
        )
    return predictor


def _fields(predictor: Predictor) -> dict[str, Any]:
    return {field.name: getattr(predictor, field.name) for field in fields(Predictor)}


def _damaged(name: str, error: Exception) -> InputError:
    return InputError(f"The run's {name} is damaged ({error!r}). Restore it from a copy.")
