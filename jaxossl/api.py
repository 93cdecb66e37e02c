"""The Python interface: `jaxossl.fit`, `load`, `predict` and `embed`."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxossl.data import open_source
from jaxossl.errors import InputError
from jaxossl.predictor import Predictor
from jaxossl.runs.config import resolve
from jaxossl.runs.models import TrainedModel, load_model, load_predictor


def fit(
    labeled: Any = None,
    unlabeled: Any = None,
    *,
    test: Any = None,
    config: str | Path | None = None,
    data: str | Path | None = None,
    out: str | Path | None = None,
    **settings: Any,
) -> TrainedModel:
    """Train a classifier and a detector of unknown images, and screen the pool.

    Args:
        labeled: A path as on the command line, a DataFrame with `path` and `label`, or one tuple
            `(images, labels)`.
        unlabeled: The pool: a path, an array of images, or a list or Series of images.
        test: Like `labeled`. Its classes that `labeled` lacks count as unknown.
        config: A YAML file or a shipped name, such as `paf/cifar10`.
        data: Your copy of the data set of the config's protocol.
        out: The run folder to write or resume. Without it, no run folder is written.
        **settings: `method`, `backbone`, `steps`, `seed`, and any other key of `--set`. `method`
            may also be a `Method`, and `backbone` a Flax Linen module, each as an object or as
            its class. The stored model loads without their source.

    Returns:
        The model, with its `metrics` and its screened `pool`.

    Raises:
        InputError: For bad data or settings, or an `out` that holds anything but this run.
        RunError: If training could not go on. With `out`, what it had saved is kept.
    """
    from jaxossl.runs.pipeline import run

    sources = {"labeled": labeled, "unlabeled": unlabeled, "test": test, "data": data}
    folder = None if out is None else Path(out).expanduser()
    return run(resolve(config, settings), folder, **sources)


def load(run: str | Path) -> TrainedModel:
    """The model of a run folder, with the run's results. Loading runs no code from it."""
    return load_model(Path(run).expanduser())


def predict(
    run: str | Path | Predictor, images: Any, *, keep: float | None = None, together: bool = False
) -> dict[str, np.ndarray]:
    """The columns path, label, confidence, unknown_score, is_unknown and p_correct, by image.

    An image that cannot be read, or a missing file in a list, keeps its row, with an empty label.

    Args:
        run: A run folder, or a model.
        images: A path as on the command line, an array, bytes, a file object, or a list or Series
            of these.
        keep: The share of known images that `is_unknown` should keep; by default 0.95.
        together: Every host of the job makes the same call, and they share the work.
    """
    model = run if isinstance(run, Predictor) else load_predictor(Path(run).expanduser())
    return model.predict(images, keep=keep, together=together)


def embed(
    images: Any, *, backbone: str | Path | None = None, image_size: int | None = None
) -> np.ndarray:
    """A pretrained backbone's features of each image. They are cached, so a second call is quick.

    In a job of several hosts, all must make the same call, and they share the work.

    Args:
        images: A path as on the command line, an array, or a list of these.
        backbone: A name on Hugging Face or a folder of weights; by default facebook/dinov2-small.
        image_size: Side in pixels that images are scaled to; by default the backbone's own.

    Returns:
        A float32 array (N, D), with one row for each image, in order. `fit` takes it as images.

    Raises:
        InputError: If an image cannot be read, since leaving it out would shift the rows.
    """
    from jaxossl.runs.embedding import embed_images

    embedded = embed_images(open_source(images, labeled=False), backbone, image_size)
    if embedded.skipped:
        raise InputError(
            f"Cannot read {embedded.first_skipped()}, so the rows would not match the images. "
            "Repair or remove it, or use the command `jaxossl embed`, which names each row's image."
        )
    return embedded.images
