"""Telling a data set's split folders from class folders, by their names and by what they hold."""

import re
from collections import Counter
from collections.abc import Mapping, Set

_KINDS = {
    "train": "train|training|trainval|trn|entrainement|entraînement|entrenamiento|treino|训练集?",
    "validation": "val|valid|validate|validation|dev|validacion|validación|validierung|验证集?",
    "test": "test|testing|tst|eval|evaluation|holdout|heldout|prueba|teste|测试集?",
    "fold": "(fold|split)(?= ?[0-9])",
}
_FILLER = "sets?|data|dataset|images?|imgs?|dir|folder|files|split"
_WORDS = {
    kind: re.compile(rf"(?<![^\W\d_])({names})({_FILLER})?(?![^\W\d_])")
    for kind, names in _KINDS.items()
}
_NO_MEANING = re.compile(rf"({_FILLER}|public|private|final|[\W\d_]|\b[ab]\b)*")
# What people sort one class's images by: dates, and numbered batches.
_BATCH = re.compile(
    r"(19|20)[0-9]{2}([\W_]?[0-9]{2})*|[0-9]{3}[a-z_]{5}|images?|masks?|raw|originals?|day|night"
    r"|(batch|session|day|week|cam|camera|part|set|run|site|video|clip|seq|shoot)[\W_]*([0-9]+|[a-z])"
)
# These are ordinary words too, so they count only as a pair, with classes inside the first.
_LEARNING = re.compile(r"(?i)learn(ing)?|lernen|apprentissage|fit|study|practice")
_EXAM = re.compile(r"(?i)exam(en)?|quiz|check|prüfen|prüfung|test(ing)?|val(idation)?|predict")
MOST_SPLITS = 5


def named_as_splits(contents: Mapping[str, Set[str]]) -> list[str]:
    """Of folders, each with the names of its subfolders, those whose names show them to be splits.

    One such name proves nothing, as `train` is also a class among vehicles.
    """
    parsed = {name: found for name in contents if (found := _parse(name))}
    for rest in {rest for _, rest in parsed.values()}:
        alike = {name: kind for name, (kind, other) in parsed.items() if other == rest}
        if len(set(alike.values())) > 1 or (not rest and len(alike) == len(contents) > 1):
            return list(alike)
    nested = [name for name, inside in contents.items() if len(_maybe_classes(inside)) > 1]
    exams = list(filter(_EXAM.fullmatch, contents))
    if len(nested) == 1 and _LEARNING.fullmatch(nested[0]) and len(exams) == len(contents) - 1 > 0:
        return [*nested, *exams]
    return nested if nested and all(parsed.get(name, ("", "?"))[1] == "" for name in nested) else []


def shared_subfolders(contents: Mapping[str, Set[str]]) -> list[str]:
    """The names that a few folders repeat inside, as splits of any name repeat their classes."""
    inside = [_maybe_classes(names) for names in contents.values()]
    counts = Counter(name for names in inside for name in names)
    shared = sorted(name for name, count in counts.items() if count > 1)
    return shared if len(shared) > 1 and len(contents) <= MOST_SPLITS else []


def _maybe_classes(names: Set[str]) -> set[str]:
    folded = {name.casefold() for name in names if name}
    kinds = {name: found[0] for name in folded if (found := _parse(name)) and not found[1]}
    splits = set(kinds) if len(set(kinds.values())) > 1 else set()
    return {name for name in folded - splits if not _BATCH.fullmatch(name)}


def _parse(name: str) -> tuple[str, str] | None:
    """The kind of split that a name mentions, and the rest of the name if that means anything."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).casefold()
    for kind, pattern in _WORDS.items():
        if pattern.search(words):
            rest = " ".join(re.sub(r"[0-9]+", " ", pattern.sub(" ", words)).split())
            return kind, "" if _NO_MEANING.fullmatch(rest) else rest
    return None
