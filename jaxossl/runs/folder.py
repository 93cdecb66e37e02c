"""The run folder: who may write to it, and whether a command may resume it."""

import contextlib
import dataclasses
import importlib.metadata
import logging
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import yaml

from jaxossl.errors import InputError
from jaxossl.paths import refuse_foreign, write_text
from jaxossl.runs import objects
from jaxossl.runs.config import KEYS, Config
from jaxossl.runs.files import SPLIT
from jaxossl.runs.record import CONFIG, FORMAT, RECORD, read_record
from jaxossl.training.checkpoints import CHECKPOINTS, saved_steps
from jaxossl.training.history import TENSORBOARD
from jaxossl.training.history_file import HISTORY

log = logging.getLogger("jaxossl")
LOCK = ".lock"
PACKAGES = ("jaxossl", "jax", "flax", "optax", "numpy")
FREE_TO_CHANGE = ("checkpoint_seconds",)


def existing_record(folder: Path) -> dict[str, Any] | None:
    """The record of the run in `folder`, or None if a new run may start there."""
    refuse_foreign(folder, CONFIG)
    return read_record(folder) if (folder / CONFIG).exists() else None


def check_new(folder: Path) -> None:
    if existing_record(folder) is not None:
        raise InputError(f"{folder} holds a run already. Give a new or empty folder.")


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Create `folder` and hold it against other processes. The lock dies with the process.

    A new folder that is left empty is removed again.
    """
    lock, is_new = filelock.FileLock(folder / LOCK, blocking=False), not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(
            f"Another process is running in {folder}. Wait for it, or give another --out."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot write in {folder}: {error.strerror}. Give another --out."
        ) from error
    try:
        for left_by_a_kill in folder.glob(".partial-*"):
            left_by_a_kill.unlink()
        yield
    finally:
        if is_new and {path.name for path in folder.glob("*")} <= {LOCK}:
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def withdraw(folder: Path) -> None:
    """Take back a new run that failed before its first checkpoint, so that it blocks nothing."""
    if not saved_steps(folder / CHECKPOINTS):
        for name in (CHECKPOINTS, TENSORBOARD):
            shutil.rmtree(folder / name, ignore_errors=True)
        for name in (HISTORY, SPLIT, CONFIG):
            (folder / name).unlink(missing_ok=True)


def as_mapping(config: Config) -> dict[str, Any]:
    """`config` as a config file would hold it, with all of the method's settings spelled out."""
    # `asdict` would drop the class of a field such as `detector=Energy()`, which tells runs apart.
    fields_of = dataclasses.asdict if config.own_method is None else objects.fields_of
    values = {key: getattr(config, key) for key in KEYS}
    values["protocol"] = config.protocol and dataclasses.asdict(config.protocol)
    values["settings"] = {config.method: fields_of(config.build_method())}
    return objects.plain(values)


def record_text(values: Mapping[str, Any], **about: Any) -> str:
    """The contents of config.yaml. `about` describes the run."""
    record = {**values, RECORD: {"format": FORMAT, "versions": _versions(), **about}}
    return yaml.safe_dump(record, sort_keys=False, allow_unicode=True)


def write_record(folder: Path, values: Mapping[str, Any], **about: Any) -> None:
    write_text(folder / CONFIG, record_text(values, **about))


def warn_of_other_setup(folder: Path, arithmetic: str | None) -> None:
    about = read_record(folder)[RECORD]
    then = about["versions"]
    changed = [f"{name} {then[name]}" for name, now in _versions().items() if then[name] != now]
    if about.get("arithmetic", arithmetic) != arithmetic:
        changed.append(f"{about['arithmetic']} arithmetic")
    if changed:
        log.warning(
            f"{folder} was begun with {', '.join(changed)}. That has changed, so the result may "
            "differ from an unbroken run's."
        )


def earlier_choices(folder: Path, record: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """What the run in `folder` chose where `config` is open. A different request is refused."""
    about = record[RECORD]
    is_open = {key: getattr(config, key) is None for key in about.get("chosen", ())}
    if about.get("paper_schedule"):
        is_open["steps"] = config.steps == "paper"
    chosen = {key: record[key] for key in is_open if is_open[key]}
    # In the run's own config.yaml, its budget has become these steps.
    if config.steps and config.steps == record.get("steps"):
        chosen |= {key: record[key] for key in ("images", "minutes")}
    stored = _flat(record)
    for key, value in _flat(as_mapping(config) | chosen).items():
        if key not in FREE_TO_CHANGE and stored.get(key) != value:
            now = "leaves it open" if value is None else f"has {value!r}"
            raise InputError(
                f"{folder} holds a run with {key}={stored.get(key)!r}, but this command {now}. "
                "Repeat the first command to resume that run, or give another --out."
            )
    return chosen


def _versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in PACKAGES}


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
