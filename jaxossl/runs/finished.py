"""A finished run that is started again: its files are restored, and follow images that moved."""

import logging
from pathlib import Path

from jaxossl import hosts
from jaxossl.data import read_table, save_split, write_table
from jaxossl.errors import InputError
from jaxossl.predictor import Predictor
from jaxossl.review.report import write_report
from jaxossl.review.results import POOL_HASH, table_hash
from jaxossl.review.stored import POOL, REPORT, REVIEW, SUGGESTIONS, read_json, write_json
from jaxossl.runs.files import SPLIT
from jaxossl.runs.inputs import Inputs

log = logging.getLogger("jaxossl")


def refresh(out: Path, inputs: Inputs, predictor: Predictor) -> None:
    """`inputs` hold the run's own data, wherever it is now. The model is left as it is."""
    if not hosts.from_writer((out / POOL).exists):
        pool = inputs.pool
        if len(pool) and inputs.backbone.frozen and inputs.pretrained:  # the model takes pixels
            pool = predictor.read(inputs.split.pool)
        columns = predictor.score(pool).columns()
        hosts.write_in(out, lambda: _write_pool(out, columns, "as it was gone"))
    hosts.write_in(out, lambda: _update_files(out, inputs))


def _update_files(out: Path, inputs: Inputs) -> None:
    _update_pool(out, inputs.pool.paths)
    _follow_files(out, inputs)
    if not (out / REPORT).exists() and (out / REVIEW).exists():
        log.info(f"Wrote {write_report(out)} again, as it was gone.")


def _write_pool(out: Path, columns: dict, reason: str) -> None:
    write_table(out / POOL, columns)
    if (out / REVIEW).exists():
        written = {POOL_HASH: table_hash((out / POOL).read_bytes())}
        write_json(out / REVIEW, read_json(out / REVIEW) | written)
    log.info(f"Wrote {out / POOL} again, {reason}.")


def _update_pool(out: Path, paths: list[str]) -> None:
    as_written = [path.encode(errors="backslashreplace").decode() for path in paths]
    try:
        table = read_table(out / POOL, ["path"])
    except InputError:
        table = {"path": []}
    if table["path"] == as_written:
        return
    review = read_json(out / REVIEW) if (out / REVIEW).exists() else {}
    if review.get(POOL_HASH) == table_hash((out / POOL).read_bytes()):
        _write_pool(out, table | {"path": paths}, "with the pool's present paths")
    elif set(table["path"]) != set(as_written):
        log.warning(
            f"{out / POOL} does not list the pool by its present paths. It may hold your edits, so "
            "it is kept. For a fresh one, rename it and repeat the command."
        )


def _follow_files(out: Path, inputs: Inputs) -> None:
    """Point the split and the suggestions at the files' new places."""
    split = inputs.split
    sources = {"labeled": split.labeled, "pool": split.pool, "test": split.test}
    if not (out / SPLIT).exists() or not any(
        source and source.files for source in sources.values()
    ):
        return
    listing = read_json(out / SPLIT)
    before = {name: [entry.get("file", "") for entry in listing.get(name, ())] for name in sources}
    now = {name: source.files for name, source in sources.items() if source and source.files}
    if all(before.get(name) == files for name, files in now.items()):
        return
    # Damaged files do not count in the hash of the data, so they may have come or gone.
    if len(before["pool"]) == len(now.get("pool", ())) and (out / SUGGESTIONS).exists():
        places = zip(before["pool"], now.get("pool", ()), split.pool.paths, strict=True)
        moved = {old: {"file": file, "path": path} for old, file, path in places if old and file}
        picks = read_json(out / SUGGESTIONS)
        write_json(out / SUGGESTIONS, [pick | moved.get(pick["file"], {}) for pick in picks])
    save_split(split, out / SPLIT)
