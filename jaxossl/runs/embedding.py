"""Embeddings on their own, for `jaxossl embed`: computed once, and given to any number of runs."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from jaxossl import hosts, process, runtime
from jaxossl.data import ImageSet, Source, open_source
from jaxossl.data.labels import natural_order
from jaxossl.errors import InputError
from jaxossl.frozen.embedding import embed_source
from jaxossl.models.backbones import is_pretrained
from jaxossl.models.pretrained import DEFAULT_BACKBONE, load_pretrained
from jaxossl.runs.backbone import check_image_size
from jaxossl.runs.outputs import check_replaceable, writing

log = logging.getLogger("jaxossl")


def embed_images(source: Source, backbone: str | Path | None, image_size: int | None) -> ImageSet:
    """The embeddings of the readable images. Every host of a job must make the same call."""
    backbone = DEFAULT_BACKBONE if backbone is None else backbone
    if not (isinstance(backbone, str | Path) and is_pretrained(str(backbone))):
        raise InputError(
            f"{backbone!s:.80} is not a pretrained backbone, so it has no weights to embed with. "
            f"Give a name on Hugging Face, such as {DEFAULT_BACKBONE}, or a folder of weights."
        )
    check_image_size(image_size)
    if source.embedding_width is not None:
        raise InputError("The data holds embeddings already. Give images.")
    if not len(source):
        raise InputError("There are no images to embed. Check the path.")
    hosts.connect()
    runtime.warn_of_old_gpu()
    with process.tuned():
        return embed_source(source, load_pretrained(backbone, image_size and int(image_size)))


def write_embeddings(
    images: Any, out: Path, backbone: str | None, image_size: int | None, overwrite: bool = False
) -> None:
    """Write an .npz that `train` reads. It names the image of each row, and those left out."""
    hosts.connect()
    hosts.from_writer(lambda: _check_target(out, overwrite, images))
    embedded = embed_images(_open_with_any_labels(images), backbone, image_size)
    if not len(embedded):
        raise InputError(f"There is no readable image to embed: {embedded.first_skipped()}.")
    arrays: dict[str, Any] = {
        "embeddings": embedded.images,
        "paths": np.array(embedded.paths, str),
        "skipped": np.array([path for path, _ in embedded.skipped], str),
    }
    if embedded.labels is not None:
        arrays["labels"] = embedded.labels
        # These keep a class such as NA from being read back as a missing label.
        arrays["class_names"] = np.array(natural_order(set(embedded.labels.tolist()) - {""}), str)
    if embedded.skipped:
        log.warning(
            f"Skipping {embedded.first_skipped()}. Later rows move up: in {out.name}, the array "
            "`paths` names the image of each row, and `skipped` those that have none."
        )

    def write() -> None:
        with writing(out, overwrite) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)

    hosts.write_in(out.parent, write)
    labels = "no labels" if embedded.labels is None else "their labels"
    count, width = embedded.images.shape
    log.info(f"Wrote {count:,} embeddings of width {width} to {out}, with {labels}.")


def _open_with_any_labels(images: Any) -> Source:
    bare = open_source(images, labeled=False)
    try:
        labeled = open_source(images, labeled=True)
    except InputError as error:  # the images opened, so only their labels can be at fault
        log.info(f"Found no labels, so the file will suit only --unlabeled. For labels: {error}")
        return bare
    if repeats := len(bare) - len(labeled):
        log.warning(f"{repeats:,} rows repeat an image. Each image gets one row; `paths` names it.")
    return labeled


def _check_target(out: Path, overwrite: bool, images: Any) -> None:
    if out.suffix.lower() != ".npz" or not out.parent.is_dir():
        raise InputError(f"Cannot write {out}. Give the name of an .npz in an existing folder.")
    if overwrite and isinstance(images, str | Path) and out.resolve() == Path(images).resolve():
        raise InputError(f"--out {out} would overwrite the input. Give another file.")
    check_replaceable(out, overwrite)
