"""All that the report takes from the data, as JSON, so that the page can be built without it."""

from typing import Any

import numpy as np

from jaxossl.data import ImageSet
from jaxossl.evaluation.overlap import image_name, overlap_notes
from jaxossl.evaluation.scored import Findings, Scored
from jaxossl.review.candidates import MAX_CANDIDATES, Candidates, Group, most_unknown_first
from jaxossl.review.copies import duplicates
from jaxossl.review.mislabeled import suspects
from jaxossl.review.pictures import thumbnail

SHOWN = 8  # pictures of a group, or pairs of pictures
LISTED = 200  # names of images in one list
BINS = 48


def review(findings: Findings, candidates: Candidates) -> dict[str, Any]:
    pool, labeled = findings.pool, findings.labeled
    assert labeled.images.labels is not None
    skipped = skipped_images(findings)
    highest = most_unknown_first(pool, np.arange(len(pool.images)))[:SHOWN]
    return {
        "histograms": _histograms(findings),
        "classes": _class_counts(labeled, pool),
        "groups": [_group(pool, group) for group in candidates.groups],
        "sampled": bool(pool.is_unknown.sum() > MAX_CANDIDATES),
        "highest": [] if candidates.groups else [_image(pool.images, row) for row in highest],
        "mislabeled": _mislabeled(labeled),
        "duplicates": _duplicates(findings),
        "skipped": {"count": len(skipped), "listed": skipped[:LISTED]},
    }


def skipped_images(findings: Findings) -> list[dict[str, str]]:
    sets = {"labeled": findings.labeled, "pool": findings.pool, "test": findings.test}
    return [
        {"path": path, "set": name, "reason": reason}
        for name, scored in sets.items()
        if scored is not None
        for path, reason in scored.images.skipped
    ]


def _image(images: ImageSet, row: int, shown: bool = True) -> dict[str, Any]:
    return {
        "name": image_name(images, row),
        "picture": thumbnail(images, row) if shown else None,
    }


def _histograms(findings: Findings) -> dict[str, Any]:
    """Counts in shared bins, of which one ends at the cutoff. The end bins hold all beyond them."""
    pool, test, threshold = findings.pool, findings.test, findings.cutoff.threshold
    scores = {
        "kept": pool.unknown_score[~pool.is_unknown],
        "flagged": pool.unknown_score[pool.is_unknown],
    }
    if test is not None:
        assert test.images.labels is not None
        known = np.isin(test.images.labels, test.classes)
        scores |= {"known": test.unknown_score[known], "unknown": test.unknown_score[~known]}
    values = np.concatenate([*scores.values(), [threshold]])
    values = values[np.isfinite(values)]
    low, high = np.quantile(values, [0.002, 0.998]) if len(values) else (0.0, 0.0)
    mark = float(np.float32(threshold)) if np.isfinite(threshold) else low
    low, high = min(low, mark), max(high, mark)
    width = max((high - low) / (BINS - 2), 1e-6 * max(1, abs(mark)))
    edges = mark + width * (np.arange(BINS + 1) - np.floor((mark - low) / width) - 1)
    bins = {name: np.searchsorted(edges[1:-1], values) for name, values in scores.items()}
    counts = {name: np.bincount(found, minlength=BINS).tolist() for name, found in bins.items()}
    return {"edges": edges.tolist(), **counts}


def _class_counts(labeled: Scored, pool: Scored) -> list[dict[str, Any]]:
    predicted, flagged = pool.logits.argmax(axis=1), pool.is_unknown
    kept_counts = np.bincount(predicted[~flagged], minlength=len(pool.classes))
    flagged_counts = np.bincount(predicted[flagged], minlength=len(pool.classes))
    return [
        {
            "name": name,
            "labeled": int(np.sum(labeled.images.labels == name)),
            "kept": int(kept),
            "flagged": int(unknown),
        }
        for name, kept, unknown in zip(pool.classes, kept_counts, flagged_counts, strict=True)
    ]


def _group(pool: Scored, group: Group) -> dict[str, Any]:
    nearest = np.bincount(pool.logits[group.rows].argmax(axis=1)).argmax()
    return {
        "size": group.size,
        "nearest": pool.classes[nearest],
        "images": [_image(pool.images, row) for row in group.rows[:SHOWN]],
    }


def _mislabeled(labeled: Scored) -> dict[str, Any]:
    images, found = labeled.images, suspects(labeled)
    assert images.labels is not None
    listed = [
        {
            "image": _image(images, suspect.row, shown=place < SHOWN),
            "other": _image(images, suspect.like_row, shown=place < SHOWN),
            "label": str(images.labels[suspect.row]),
            "looks_like": suspect.looks_like,
            "votes": suspect.votes,
            "neighbours": suspect.neighbours,
        }
        for place, suspect in enumerate(found[:LISTED])
    ]
    return {"count": len(found), "listed": listed}


def _duplicates(findings: Findings) -> dict[str, Any] | None:
    if findings.test is None:
        return None
    test, training = findings.test.images, [findings.labeled.images, findings.pool.images]
    found = duplicates(test, training)
    listed = [
        {
            "image": _image(test, pair.test_row, shown=place < SHOWN),
            "other": _image(training[pair.part], pair.row, shown=place < SHOWN),
            "set": ("labeled images", "pool")[pair.part],
            "exact": pair.exact,
        }
        for place, pair in enumerate(found[:LISTED])
    ]
    in_pool = sum(pair.part for pair in found)
    example = image_name(test, found[0].test_row) if found else None
    notes = overlap_notes(len(found) - in_pool, in_pool, example)
    return {"count": len(found), "listed": listed, "notes": notes}
