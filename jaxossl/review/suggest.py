"""`jaxossl suggest`: the top of a run's stored ranking, as a table to fill in."""

import logging
import os
from pathlib import Path

from jaxossl.errors import InputError
from jaxossl.review.stored import MAX_SUGGESTIONS, SUGGESTIONS, read_json

log = logging.getLogger("jaxossl")


def suggest(folder: Path, count: int, relative_to: Path) -> dict[str, list[str]]:
    """Columns for a CSV in the folder `relative_to`. With labels filled in, it is labeled data."""
    if not 1 <= count <= MAX_SUGGESTIONS:
        raise InputError(f"count is {count}. Give a number from 1 to {MAX_SUGGESTIONS:,}.")
    picks = read_json(folder / SUGGESTIONS)[:count]
    if len(picks) < count:
        log.warning(f"The pool has only {len(picks):,} distinct images left to label.")
    if gone := [pick["file"] for pick in picks if pick["file"] and not Path(pick["file"]).exists()]:
        log.warning(
            f"{len(gone):,} of these images are no longer where the run read them, such as "
            f"{gone[0]}. Put them back, or correct their paths in the CSV."
        )
    return {
        "path": [_path(pick["file"], relative_to) or pick["path"] for pick in picks],
        "label": [""] * len(picks),
        "guess": [pick["guess"] for pick in picks],
        "reason": [pick["reason"] for pick in picks],
    }


def _path(file: str, relative_to: Path) -> str:
    folder = relative_to.resolve()
    # From a folder reached through a link, programs disagree on where ".." leads.
    linked = str(folder) != os.path.abspath(relative_to)  # noqa: PTH100 (keeps links)
    return file if linked or not file else os.path.relpath(file, folder)
