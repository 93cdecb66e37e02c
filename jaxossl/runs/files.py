"""The files of a finished run, held in memory. A model keeps them, so that it needs no folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxossl import storage
from jaxossl.errors import InputError
from jaxossl.evaluation.scored import Findings
from jaxossl.review.stored import METRICS, POOL, REVIEW, SKIPPED, SUGGESTIONS
from jaxossl.runs.record import CONFIG
from jaxossl.training.history_file import HISTORY

MODEL, SPLIT = "model.safetensors", "split.json"
FINGERPRINTS = "fingerprints.safetensors"  # of the training images, for `evaluate`
# The model and the report are not among these, as both are made anew for each folder.
KEPT = (CONFIG, SPLIT, HISTORY, POOL, SKIPPED, SUGGESTIONS, REVIEW, METRICS)
Files = Mapping[str, bytes]  # by name


def method_files(findings: Findings) -> Files:
    return {name: storage.pack(value) for name, value in findings.files.items()}


def read_files(folder: Path, names: Sequence[str] | None = None) -> Files:
    """Those that the run in `folder` has, by default all. A method's are known by their suffix."""
    own = (path.name for path in folder.glob("[!.]*.safetensors") if path.name != MODEL)
    paths = (folder / name for name in names or (*own, *KEPT))
    try:
        return {path.name: path.read_bytes() for path in paths if path.is_file()}
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}. Make it readable."
        ) from error
