"""The names of a finished run's results, and reading and writing those that are JSON."""

import json
from pathlib import Path
from typing import Any

from jaxossl.errors import InputError
from jaxossl.paths import write_text

METRICS, REVIEW, SUGGESTIONS = "metrics.json", "review.json", "suggestions.json"
POOL, SKIPPED, REPORT = "pool.csv", "skipped.csv", "report.html"
MAX_SUGGESTIONS = 2000


def json_text(content: Any, indent: int | None = None) -> str:
    return json.dumps(content, indent=indent, allow_nan=False) + "\n"


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    write_text(path, json_text(content, indent))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{path.parent} has no {path.name}, so it is not a finished run. Check the path, or "
            "repeat the train command to finish the run. An imported model has no pool, so none."
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
