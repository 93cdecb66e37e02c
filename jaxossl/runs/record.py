"""Reading a run's config.yaml. It imports no JAX, so that `report` and `suggest` start at once."""

from pathlib import Path
from typing import Any

import yaml

from jaxossl.errors import InputError
from jaxossl.paths import write_text

FORMAT = 2  # in format 1, a checkpoint was one packed byte array
CONFIG = "config.yaml"
RECORD = "run"  # the part of it that describes the run rather than asks for it


def read_record(folder: Path) -> dict[str, Any]:
    """The config.yaml of a run that this version can open."""
    if not folder.is_dir():
        raise InputError(f"There is no run folder {folder}. Give the --out of `jaxossl train`.")
    path = folder / CONFIG
    try:
        record: Any = yaml.safe_load(path.read_bytes()) if path.is_file() else None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is damaged. Restore it from a copy. {error}") from error
    about = record.get(RECORD) if isinstance(record, dict) else None
    if not isinstance(about, dict) or not isinstance(about.get("format"), int):
        raise InputError(f"{folder} is not a jaxossl run: it has no {CONFIG} written by one.")
    check_format(folder, about["format"])
    return record


def raise_format(folder: Path) -> None:
    """Mark a resumed run as of this format, as its next checkpoints will be."""
    record = read_record(folder)
    if record[RECORD]["format"] < FORMAT:
        record[RECORD]["format"] = FORMAT
        write_text(folder / CONFIG, yaml.safe_dump(record, sort_keys=False, allow_unicode=True))


def check_format(folder: Path, format: int) -> None:
    if format > FORMAT:
        raise InputError(
            f"{folder} has format {format}, but this jaxossl reads up to {FORMAT}. Upgrade jaxossl."
        )
