"""Commands that use a finished run: predict, evaluate, suggest and analyze."""

import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jaxossl.cli.options import IMAGES, Images, Json, Keep, Overwrite, Run, TableOut
from jaxossl.errors import InputError
from jaxossl.review.stored import POOL, SKIPPED

if TYPE_CHECKING:
    from jaxossl.predictor import Predictor


def predict(
    run: Run, images: Images, out: TableOut = None, keep: Keep = None, overwrite: Overwrite = False
) -> None:
    """Classify images and flag the unknown ones. A damaged image gets an empty label."""
    from jaxossl import runtime

    model = _join(run, lambda: _check_table_target(out, overwrite, "predict", run, images))
    columns = model.predict(images, keep=keep, together=True)
    if not any(columns["label"]):
        raise InputError(f"There is no readable image to score in {images}. Check the path.")
    if runtime.is_writer():
        _write_table(columns, out, overwrite, "predict")


def evaluate(
    run: Run,
    test: Annotated[str, Option(help=f"Labeled test images: {IMAGES}.")],
    keep: Keep = None,
    as_json: Json = False,
) -> None:
    """Measure a model on labeled images. Classes that it was not trained on are unknown."""
    from jaxossl import runtime
    from jaxossl.review.summary import evaluation_summary
    from jaxossl.runs.files import FINGERPRINTS, read_files
    from jaxossl.runs.models import with_files

    predictor = _join(run)
    files = read_files(run.expanduser(), [FINGERPRINTS]) if runtime.is_writer() else {}
    metrics = with_files(predictor, files).evaluate(test, keep=keep, together=True)
    if runtime.is_writer():
        content = {"test": metrics, "notes": metrics["notes"]}
        print(json.dumps(content, indent=2) if as_json else evaluation_summary(metrics))


def suggest(
    run: Run,
    count: Annotated[int, Option(min=1, help="How many images to list.")] = 50,
    out: TableOut = None,
    overwrite: Overwrite = False,
) -> None:
    """List pool images worth labeling next. Filled in, the CSV goes back into --labeled."""
    from jaxossl.review.suggest import suggest
    from jaxossl.runs.record import read_record

    # Even its own earlier table is kept: someone may be filling it in.
    _check_table_target(out, overwrite, None, run)
    read_record(run)
    _write_table(suggest(run, count, out.parent if out else Path()), out, overwrite, None)


def analyze(run: Run, images: Images, out: TableOut = None, overwrite: Overwrite = False) -> None:
    """Write each image's Jacobian norm, margin, local Lipschitz constant and PAF's bounds."""
    from jaxossl import theory
    from jaxossl.data import open_source
    from jaxossl.runs.models import load_predictor

    _check_table_target(out, overwrite, "analyze", run, images)
    model = load_predictor(run.expanduser())
    if model.format is None:
        raise InputError(f"{run} takes embeddings, and analyze needs pixels. Give a run on images.")
    read = model.read(open_source(images, labeled=False))
    weights = theory.head_weights(model)
    table = theory.sample_table(model.logits, model.features, read.images, head_weights=weights)
    _write_table({"path": read.paths, **table}, out, overwrite, "analyze")


def _join(run: Path, check: Callable[[], None] = lambda: None) -> "Predictor":
    """Join the job's other hosts, if any. The writer calls `check`, and sends them the model."""
    from jaxossl import hosts
    from jaxossl.runs.models import NO_CLASSIFIER, load_predictor

    def load() -> "Predictor":
        check()
        if not (model := load_predictor(run.expanduser())).classes:
            raise InputError(NO_CLASSIFIER)
        return model

    hosts.connect()
    return hosts.from_writer(load)


def _check_table_target(
    out: Path | None, overwrite: bool, command: str | None, run: Path, source: str | None = None
) -> None:
    """Refuse, before the work, a file that cannot or must not be written."""
    from jaxossl.runs.outputs import check_replaceable

    if out is None:
        return
    if not out.parent.is_dir():
        raise InputError(f"Cannot write {out}. Give the name of a file in an existing folder.")
    if not out.exists():
        return
    if not out.is_file():
        raise InputError(f"{out} is a folder or a device. Leave out --out, or name a file.")
    is_earlier_table = out.suffix == ".csv" and out.name not in (POOL, SKIPPED)
    if out.resolve().is_relative_to(run.resolve()) and not is_earlier_table:
        raise InputError(f"--out {out} is a file of the run. Give another name.")
    if source is not None and out.resolve() == Path(source).resolve():
        raise InputError(f"--out {out} would overwrite the input. Give another file.")
    check_replaceable(out, overwrite, command)


def _write_table(
    columns: Mapping[str, Any], out: Path | None, overwrite: bool, command: str | None
) -> None:
    from jaxossl.data import write_table
    from jaxossl.runs.outputs import writing

    if out is None:
        write_table(sys.stdout, columns)
        return
    with writing(out, overwrite, command) as partial:
        write_table(partial, columns)


COMMANDS = {"predict": predict, "evaluate": evaluate, "suggest": suggest, "analyze": analyze}
