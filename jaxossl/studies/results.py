"""Reads a folder of runs, and says which are missing and which do not compare."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from jaxossl.errors import InputError, some
from jaxossl.review.stored import METRICS, read_json
from jaxossl.runs.record import CONFIG, RECORD, read_record
from jaxossl.studies.manifest import Entry, read_manifest

# name: (part and key in metrics.json, title)
MEASURES = {
    "accuracy": ("test", "accuracy", "Accuracy"),
    "auroc": ("test", "auroc", "AUROC"),
    "open_accuracy": ("test", "open_accuracy", "Open-set accuracy"),
    "fpr95": ("test", "fpr95", "FPR95"),
    "aupr": ("test", "aupr", "AUPR"),
    "oscr": ("test", "oscr", "OSCR"),
    "calibration_error": ("test", "calibration_error", "Calibration error"),
    "outlier_auroc": ("test", "outlier_auroc", "Outlier AUROC"),
    "pool_auroc": ("pool", "auroc", "Pool AUROC"),
}
DEFAULT_LENGTH = "the method's default length"
OWN, PUBLISHED = "each method's default", "each paper's"
VIEWS = {None: OWN, "paper": PUBLISHED, "shared": "the same for all methods"}  # by `recipe`
T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    """A finished run: its `MEASURES` and `seconds`, and the traits that must match to compare."""

    entry: Entry
    numbers: dict[str, float | None]
    traits: dict[str, str]


@dataclass(frozen=True)
class Results:
    entries: list[Entry]  # of all runs, finished or not
    finished: list[Result]
    warnings: list[str]


def read_results(folder: Path) -> Results:
    """The runs that study.json lists, and any others directly inside `folder`."""
    listed: dict[str, Entry | None] = {entry.folder: entry for entry in read_manifest(folder)}
    for path in sorted(folder.glob(f"*/{CONFIG}")):
        listed.setdefault(path.parent.name, None)
    if not listed:
        raise InputError(f"{folder} holds no runs. Give the --out of `jaxossl train` or `sweep`.")
    entries, finished, lacking = [], [], []
    for name, entry in listed.items():
        run = folder / name
        try:
            if not (run / CONFIG).exists():
                lacking.append(("Missing, never started or failed at once", name))
            else:
                record = read_record(run)
                entry = entry or _entry_of(name, record)
                if (run / METRICS).exists():
                    finished.append(Result(entry, _numbers(run), _traits(record)))
                else:
                    lacking.append(("Missing, begun but not finished", name))
        except (InputError, AttributeError, KeyError, TypeError, ValueError):
            lacking.append(("Missing, damaged or of another format", name))
        entries += [entry] if entry else []
    by_reason = grouped(lacking, lambda pair: pair[0]).items()
    warnings = [f"{reason}: {some(name for _, name in pairs)}." for reason, pairs in by_reason]
    return Results(entries, finished, [*warnings, *_unlike(finished)])


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    """In order of first appearance."""
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _entry_of(name: str, record: dict[str, Any]) -> Entry:
    method, mismatch = record["method"], (record["protocol"] or {}).get("mismatch")
    return Entry(
        folder=name,
        variant=method,
        method=method,
        setting="",
        mismatch=mismatch,
        seed=record["seed"],
    )


def _numbers(run: Path) -> dict[str, float | None]:
    metrics = read_json(run / METRICS)
    # Runs of earlier versions lack some of the measures.
    numbers = {name: metrics[part].get(key) for name, (part, key, _) in MEASURES.items()}
    numbers["seconds"] = metrics["seconds"]
    return {name: None if value is None else float(value) for name, value in numbers.items()}


def _traits(record: dict[str, Any]) -> dict[str, str]:
    about = record[RECORD]
    return {
        "split": json.dumps(about["split"], sort_keys=True),
        "settings": json.dumps([record["settings"], record["optimizer"], record["batch_scale"]]),
        "backbone": f"{record['backbone']}{' (frozen)' if record['frozen'] else ''}",
        "budget": _budget(record),
        "views": VIEWS[record.get("recipe")],
        "optimiser": _optimiser(record),
        "versions": ", ".join(f"{name} {number}" for name, number in about["versions"].items()),
        "devices": about["devices"],
        "arithmetic": about.get("arithmetic") or "unrecorded",
    }


def _optimiser(record: dict[str, Any]) -> str:
    name = record["optimizer"]
    is_open = name in (None, "method") or "optimizer" in record[RECORD]["chosen"]
    if record.get("recipe") == "paper" and is_open:
        return PUBLISHED
    return OWN if name in (None, "method") else name


def _budget(record: dict[str, Any]) -> str:
    if record[RECORD]["paper_schedule"]:
        return "the paper's schedule"
    asked = (key for key in ("images", "minutes", "steps") if key not in record[RECORD]["chosen"])
    return next((f"{record[key]:,} {key}" for key in asked if record[key]), DEFAULT_LENGTH)


# trait: the fields of an entry that runs share if they ought to share the trait
ALIKE = {
    "split": ("setting", "mismatch", "seed"),
    "settings": ("setting", "variant"),
    **dict.fromkeys(("backbone", "budget", "views", "optimiser"), ("setting",)),
    **dict.fromkeys(("versions", "devices", "arithmetic"), ("setting",)),
}
UNQUOTED = ("split", "settings")  # their texts would tell a reader nothing


def _unlike(results: list[Result]) -> Iterator[str]:
    def by(*fields: str) -> Iterable[list[Result]]:
        return grouped(results, lambda r: tuple(getattr(r.entry, f) for f in fields)).values()

    for trait, fields in ALIKE.items():
        for peers in by(*fields):
            usual = Counter(result.traits[trait] for result in peers).most_common(1)[0][0]
            example = next(r.entry.folder for r in peers if r.traits[trait] == usual)
            others = [result for result in peers if result.traits[trait] != usual]
            for value, odd in grouped(others, lambda r: r.traits[trait]).items():  # noqa: B023
                how = "" if trait in UNQUOTED else f" ({value}, not {usual})"
                names = some(result.entry.folder for result in odd)
                yield f"Other {trait} than {example}{how}: {names}."
    for twins in by("setting", "variant", "mismatch", "seed"):
        if len(twins) > 1:
            yield f"One seed counts more than once: {some(r.entry.folder for r in twins)}."
    if len({r.entry.method for r in results if r.traits["budget"] == DEFAULT_LENGTH}) > 1:
        yield "Unequal budgets: each method ran for its own default length."
