"""The Python interface: `jaxossl.fit`, `load` and `predict`."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxossl.predictor import Predictor
from jaxossl.runs.config import resolve
from jaxossl.runs.models import load_predictor


def fit(
    labeled: Any = None,
    unlabeled: Any = None,
    *,
    test: Any = None,
    config: str | Path | None = None,
    data: str | Path | None = None,
    out: str | Path | None = None,
    **settings: Any,
) -> Predictor:
    """Train a classifier and a detector of unknown images.

    Args:
        labeled, test: A path as on the command line, or `(images, labels)` arrays.
        unlabeled: A path, or an array of images.
        config, data: A config and its data set, as in `jaxossl train CONFIG --data DATASET`.
        out: The run folder to write or resume. Without it, nothing is written.
        settings: `method`, `steps`, `backbone`, `seed`, and any other key of `--set`.
    """
    from jaxossl.runs.pipeline import run

    sources = {"labeled": labeled, "unlabeled": unlabeled, "test": test, "data": data}
    return run(
        resolve(config, settings), None if out is None else Path(out).expanduser(), **sources
    )[0]


def load(run: str | Path) -> Predictor:
    """The model of a run folder. Loading runs no code from it."""
    return load_predictor(Path(run).expanduser())


def predict(
    run: str | Path | Predictor, images: Any, *, together: bool = False
) -> dict[str, np.ndarray]:
    """The columns path, label, confidence, unknown_score and is_unknown, one row an image.

    With `together`, every host of the job must make the same call, and they share the work.
    """
    return (run if isinstance(run, Predictor) else load(run)).predict(images, together=together)
