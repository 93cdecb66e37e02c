"""study.json lists the runs that a study folder should hold, so that a report can miss them."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from jaxossl import settings
from jaxossl.errors import InputError
from jaxossl.evaluation.stored import read_json, write_json
from jaxossl.runs.folder import FORMAT, check_format, refuse_foreign
from jaxossl.studies.study import Entry

MANIFEST = "study.json"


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
    import filelock

    refuse_foreign(folder, MANIFEST)
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".study.lock"):  # a job array's tasks start together
        names = {entry.folder for entry in entries}
        listed = read_manifest(folder)
        earlier = [e for e in listed if e.folder not in names and (folder / e.folder).exists()]
        if (merged := [*entries, *earlier]) != listed:
            write_json(folder / MANIFEST, {"format": FORMAT, "runs": [*map(asdict, merged)]}, 1)
