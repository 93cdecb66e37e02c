"""Commands that lead to a run: demo, train, embed and methods."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxossl.cli.options import IMAGES, Assignments, Data, Images, Json, Overwrite, RunOut
from jaxossl.review.stored import POOL, REPORT


def demo(out: Annotated[Path | None, Option(help="Keep the run in this folder.")] = None) -> None:
    """Train on handwritten digits, with no download, and compare with the labels alone."""
    import tempfile

    from jaxossl.demo import digits
    from jaxossl.runs.config import resolve

    config = resolve(None, {"compare": True, "steps": 500})
    with tempfile.TemporaryDirectory() as scratch:
        _train(config, out or Path(scratch), out is not None, **digits())


def train(
    out: RunOut,
    config: Annotated[
        str | None, Argument(metavar="[CONFIG]", help="A YAML file, or a name like paf/cifar10.")
    ] = None,
    labeled: Annotated[
        list[str] | None, Option(help=f"Labeled images: {IMAGES}. Repeatable.")
    ] = None,
    unlabeled: Annotated[list[str] | None, Option(help="The pool. Repeatable.")] = None,
    test: Annotated[
        str | None, Option(help="Labeled test images; other classes are unknown.")
    ] = None,
    data: Data = None,
    mismatch: Annotated[
        float | None, Option(help="The unknown share of a protocol's pool.")
    ] = None,
    method: Annotated[
        str | None, Option(help="See `jaxossl methods`; or my_file.py:MyMethod.")
    ] = None,
    backbone: Annotated[
        str | None, Option(help="small, wrn-28-2, facebook/dinov2-small, ...")
    ] = None,
    image_size: Annotated[
        int | None, Option(help="Side in pixels that images are scaled to.")
    ] = None,
    steps: Annotated[int | None, Option(help="Steps of the whole run.")] = None,
    minutes: Annotated[float | None, Option(help="Fit the run into this time instead.")] = None,
    seed: Annotated[int | None, Option(help="Of the split, the weights and the batches.")] = None,
    assignments: Assignments = None,
) -> None:
    """Train a classifier and an unknown-detector, and screen the pool."""
    began = time.monotonic()
    from jaxossl.runs.config import parse_assignments, resolve

    flags: dict[str, Any] = {"method": method, "backbone": backbone, "image_size": image_size}
    flags |= {"seed": seed, "steps": steps, "minutes": minutes, "mismatch": mismatch}
    overrides = parse_assignments(assignments or ())
    overrides |= {key: value for key, value in flags.items() if value is not None}
    sources = {"labeled": labeled or None, "unlabeled": unlabeled or None, "test": test}
    _train(resolve(config, overrides), out, True, began=began, data=data, **sources)


def _train(config: Any, out: Path, kept: bool, **arguments: Any) -> None:
    from jaxossl import runtime
    from jaxossl.review.summary import summary
    from jaxossl.runs.pipeline import run

    metrics = run(config, out, **arguments).metrics
    if metrics is not None and runtime.is_writer():
        print(summary(metrics))
        if kept:
            print(f"\nThe results are in {out / POOL} and {out / REPORT}.")


def embed(
    images: Images,
    out: Annotated[Path, Option(help="A new .npz, which `train` takes in place of the images.")],
    backbone: Annotated[
        str | None, Option(help="A pretrained one; by default facebook/dinov2-small.")
    ] = None,
    image_size: Annotated[
        int | None, Option(help="Side in pixels; by default the backbone's own.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the images' embeddings, paths and any labels. Unreadable images are listed apart."""
    from jaxossl.runs.embedding import write_embeddings

    write_embeddings(images, out, backbone, image_size, overwrite)


def methods(as_json: Json = False) -> None:
    """List the training methods."""
    from jaxossl.catalog import METHODS

    listed = [{"name": name, "summary": summary} for name, (_, summary) in METHODS.items()]
    lines = (f"{method['name']:<18}{method['summary']}" for method in listed)
    print(json.dumps(listed, indent=2) if as_json else "\n".join(lines))


COMMANDS = {"demo": demo, "train": train, "embed": embed, "methods": methods}
