"""study.json lists the runs that a study folder should hold, so that a report can miss them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock

from jaxossl import settings
from jaxossl.errors import InputError
from jaxossl.paths import refuse_foreign
from jaxossl.review.stored import read_json, write_json
from jaxossl.runs.record import FORMAT, check_format
from jaxossl.settings import Count

MANIFEST = "study.json"


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A run's folder within the study, and its place in the tables.

    Attributes:
        variant: The method or its named variant, with the varied settings that are its own.
        setting: The varied settings that all methods share, as text.
    """

    folder: str
    variant: str
    method: str
    setting: str
    mismatch: float | None
    seed: Count


def read_manifest(folder: Path) -> list[Entry]:
    """No entries if `folder` has no manifest."""
    if not (folder / MANIFEST).is_file():
        return []
    content = read_json(folder / MANIFEST)
    try:
        check_format(folder, content["format"])
        return [settings.build(Entry, entry, f"key in {MANIFEST}") for entry in content["runs"]]
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{folder / MANIFEST} is damaged or was not written by jaxossl ({error!r}). Restore "
            "it from a copy, or give another folder."
        ) from error


def write_manifest(folder: Path, entries: Sequence[Entry]) -> None:
    """List `entries`, and the runs of earlier sweeps that are in `folder`."""
    refuse_foreign(folder, MANIFEST)
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".study.lock"):  # a job array's tasks start together
        names = {entry.folder for entry in entries}
        listed = read_manifest(folder)
        earlier = [e for e in listed if e.folder not in names and (folder / e.folder).exists()]
        if (merged := [*entries, *earlier]) != listed:
            write_json(folder / MANIFEST, {"format": FORMAT, "runs": [*map(asdict, merged)]}, 1)
