"""Commands that use a finished run: predict, evaluate, suggest and analyze."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jaxossl.cli.options import IMAGES, Images, Json, Run, TableOut
from jaxossl.errors import InputError
from jaxossl.review.stored import POOL, SKIPPED

if TYPE_CHECKING:
    from jaxossl.predictor import Predictor


def predict(run: Run, images: Images, out: TableOut = None) -> None:
    """Classify images and flag the unknown ones."""
    from jaxossl import runtime

    columns = _join(run, out, images).predict(images, together=True)
    if runtime.is_writer():
        _write_table(columns, out)


def evaluate(
    run: Run,
    test: Annotated[str, Option(help=f"Labeled test images: {IMAGES}.")],
    as_json: Json = False,
) -> None:
    """Measure a model on labeled images. Classes that it was not trained on are unknown."""
    from jaxossl import runtime
    from jaxossl.review.summary import evaluation_summary

    metrics = _join(run).evaluate(test, together=True)
    if runtime.is_writer():
        print(json.dumps({"test": metrics}, indent=2) if as_json else evaluation_summary(metrics))


def suggest(
    run: Run,
    count: Annotated[int, Option(min=1, help="How many images to list.")] = 50,
    out: TableOut = None,
) -> None:
    """List pool images worth labeling next. Filled in, the CSV goes back into --labeled."""
    from jaxossl.review.suggest import suggest
    from jaxossl.runs.record import read_record

    _check_table_target(out, run)
    if out is not None and out.exists():
        raise InputError(f"{out} exists, and may hold your answers. Give another --out.")
    read_record(run)
    _write_table(suggest(run, count, out.parent if out else Path()), out)


def analyze(run: Run, images: Images, out: TableOut = None) -> None:
    """Write each image's Jacobian norm, margin, local Lipschitz constant and PAF's bounds."""
    from jaxossl import theory
    from jaxossl.data import open_source
    from jaxossl.runs.models import load_predictor

    _check_table_target(out, run, images)
    model = load_predictor(run.expanduser())
    if model.format is None:
        raise InputError(f"{run} takes embeddings, and analyze needs pixels. Give a run on images.")
    read = model.read(open_source(images, labeled=False))
    weights = theory.head_weights(model)
    table = theory.sample_table(model.logits, model.features, read.images, head_weights=weights)
    _write_table({"path": read.paths, **table}, out)


def _join(run: Path, out: Path | None = None, source: str | None = None) -> "Predictor":
    """Join the job's other hosts, if any. The writer checks `out`, and sends them the model."""
    from jaxossl import hosts
    from jaxossl.runs.models import NO_CLASSIFIER, load_predictor

    def load() -> "Predictor":
        _check_table_target(out, run, source)
        if not (model := load_predictor(run.expanduser())).classes:
            raise InputError(NO_CLASSIFIER)
        return model

    hosts.connect()
    return hosts.from_writer(load)


def _check_table_target(out: Path | None, run: Path, source: str | None = None) -> None:
    """Refuse, before the work, a file that cannot or must not be written."""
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


def _write_table(columns: Mapping[str, Any], out: Path | None) -> None:
    from jaxossl.data import write_table

    write_table(out or sys.stdout, columns)


COMMANDS = {"predict": predict, "evaluate": evaluate, "suggest": suggest, "analyze": analyze}
