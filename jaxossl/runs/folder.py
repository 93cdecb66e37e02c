"""The run folder: who may write to it, and whether a command may resume it."""

import contextlib
import dataclasses
import importlib.metadata
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from jaxossl.errors import InputError
from jaxossl.paths import replacing
from jaxossl.runs.config import RECORD, Config, read_yaml

FORMAT = 1
CONFIG, MODEL, METRICS, SPLIT = "config.yaml", "model.safetensors", "metrics.json", "split.json"
PACKAGES = ("jaxossl", "jax", "flax", "optax", "numpy")
FREE_TO_CHANGE = ("checkpoint_seconds",)  # these have no bearing on the result


def read_record(folder: Path) -> dict[str, Any]:
    """The config.yaml of a run that this version can open."""
    if not folder.is_dir():
        raise InputError(f"There is no run folder {folder}. Give the --out of `jaxossl train`.")
    record = read_yaml(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    about = record.get(RECORD)
    if not isinstance(about, dict) or not isinstance(about.get("format"), int):
        raise InputError(f"{folder} is not a jaxossl run: it has no {CONFIG} written by one.")
    if about["format"] > FORMAT:
        raise InputError(
            f"{folder} has format {about['format']}, but this jaxossl reads up to {FORMAT}. "
            "Upgrade jaxossl."
        )
    return record


def existing_record(folder: Path) -> dict[str, Any] | None:
    """The record of the run in `folder`, or None if a new run may start there."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file. Give a new or empty folder.")
    visible = [path.name for path in folder.glob("*") if not path.name.startswith(".")]
    if visible and CONFIG not in visible:
        raise InputError(
            f"--out {folder} holds something else ({visible[0]}). Give a new or empty folder."
        )
    return read_record(folder) if visible else None


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Create `folder` and hold it against other processes. The lock dies with the process."""
    import filelock

    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(
            f"Another process is running in {folder}. Wait for it, or give another --out."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}. Give another --out.") from error
    try:
        yield
    finally:
        lock.release()


def as_mapping(config: Config) -> dict[str, Any]:
    """`config` as a config file would hold it, with all of the method's settings spelled out."""
    values = dataclasses.asdict(config)
    values["settings"] = {config.method: dataclasses.asdict(config.build_method())}
    return json.loads(json.dumps(values))


def write_record(folder: Path, values: Mapping[str, Any], **about: Any) -> None:
    versions = {name: importlib.metadata.version(name) for name in PACKAGES}
    record = {**values, RECORD: {"format": FORMAT, "versions": versions, **about}}
    with replacing(folder / CONFIG) as partial:
        partial.write_text(yaml.safe_dump(record, sort_keys=False), "utf-8")


def resumed_plan(folder: Path, record: Mapping[str, Any], config: Config) -> Config:
    """`config` with the choices that the run in `folder` made, unless they ask different things."""
    chosen = {key: record[key] for key in record[RECORD].get("chosen", ())}
    chosen = {
        key: value for key, value in chosen.items() if getattr(config, key) in (None, "paper")
    }
    plan = dataclasses.replace(config, **chosen)
    stored, asked = _flat(record), _flat(as_mapping(plan))
    for key, value in asked.items():
        if key not in FREE_TO_CHANGE and stored.get(key) != value:
            now = "leaves it open" if value is None else f"has {value!r}"
            raise InputError(
                f"{folder} holds a run with {key}={stored.get(key)!r}, but this command {now}. "
                "Repeat the first command to resume that run, or give another --out."
            )
    return plan


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
