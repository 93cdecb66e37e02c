"""`jaxossl export`: checks where to write, and writes whole files only."""

from pathlib import Path
from typing import Any

from jaxossl.errors import InputError, unknown_name
from jaxossl.exchange.serving import export_jax
from jaxossl.exchange.splits import export_split
from jaxossl.exchange.state_dict import export_torch
from jaxossl.runs.models import load_predictor
from jaxossl.runs.outputs import check_replaceable, writing
from jaxossl.runs.record import read_record

MODEL_FORMATS = {"jax": export_jax, "torch": export_torch}


def export(
    run: str | Path,
    format: str,
    out: str | Path,
    overwrite: bool = False,
    keep: float | None = None,
    **sources: Any,
) -> None:
    """Write the model or the split of `run` to the file `out`. `sources` are `export_split`'s."""
    run, out, format = Path(run), Path(out), format.lower()
    if format not in (*MODEL_FORMATS, "split"):
        raise unknown_name("format", format, (*MODEL_FORMATS, "split"))
    if keep is not None and format != "jax":
        raise InputError(f"--format {format} holds no cutoff. Leave out --keep.")
    read_record(run)
    given = [x for value in sources.values() for x in (value if type(value) is list else [value])]
    inputs = [Path(x) for x in given if isinstance(x, str | Path)]
    if inputs and not (format == "split" and out.suffix.lower() == ".npz"):
        raise InputError(
            "Only --format split with an .npz as --out reads data. Leave the data out."
        )
    _check_target(out, overwrite, [run, *inputs])
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error}. Give another --out.") from error
    with writing(out, overwrite) as partial:
        if format == "split":
            export_split(run, partial, **sources)
        else:
            MODEL_FORMATS[format](load_predictor(run).keeping(keep), partial)


def _check_target(out: Path, overwrite: bool, inputs: list[Path]) -> None:
    if not out.exists():
        return
    if not out.is_file():
        raise InputError(f"--out {out} is a folder or a device. Give the name of a file.")
    if any(out.resolve().is_relative_to(path.resolve()) for path in inputs):
        raise InputError(f"--out {out} is a file of the run or of its data. Give another name.")
    check_replaceable(out, overwrite)
