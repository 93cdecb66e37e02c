"""Open-set metrics, as fractions. What cannot be computed is None."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxossl.data.labels import natural_order
from jaxossl.data.protocol import OUTLIERS
from jaxossl.evaluation.scored import Scored

Scores = Float[np.ndarray, " _images"]
MEASURES = (
    "accuracy",
    "auroc",
    "aupr",
    "oscr",
    "fpr95",
    "calibration_error",
    "open_accuracy",
    "known_rejected",
    "known_rejected_interval",
    "unknown_rejected",
    "images",
    "known_images",
    "unknown_images",
    "outlier_auroc",
    "outliers",
    "per_class",
)
CALIBRATION_BINS = 15


def measure(scored: Scored) -> dict[str, Any]:
    """The `MEASURES` of labeled images. A label that the model lacks counts as unknown.

    A protocol's test outliers are measured apart, each source against the known images.
    """
    truth = scored.images.labels
    assert truth is not None
    known = np.isin(truth, scored.classes)
    sources = [name for name in natural_order(truth[~known]) if name.startswith(OUTLIERS)]
    unknown = ~known & ~np.isin(truth, sources)
    label, rejected, score = scored.label, scored.is_unknown, scored.unknown_score
    correct = label == truth

    recalls = [share((correct & ~rejected)[truth == name]) for name in scored.classes]
    outliers: list[dict[str, Any]] = [
        {
            "name": name.removeprefix(OUTLIERS),
            "images": int((truth == name).sum()),
            "auroc": auroc(score[known], score[truth == name]),
            "aupr": aupr(score[known], score[truth == name]),
            "fpr95": fpr95(score[known], score[truth == name]),
        }
        for name in sources
    ]
    return {
        "accuracy": share(correct[known]),
        "auroc": auroc(score[known], score[unknown]),
        "aupr": aupr(score[known], score[unknown]),
        "oscr": oscr(score[known], correct[known], score[unknown]),
        "fpr95": fpr95(score[known], score[unknown]),
        "calibration_error": calibration_error(scored.confidence[known], correct[known]),
        "open_accuracy": _mean([*recalls, share(rejected[unknown])]),
        "known_rejected": share(rejected[known]),
        "known_rejected_interval": binomial_interval(int(rejected[known].sum()), int(known.sum())),
        "unknown_rejected": share(rejected[unknown]),
        "images": len(truth),
        "known_images": int(known.sum()),
        "unknown_images": int(unknown.sum()),
        "outlier_auroc": _mean([source["auroc"] for source in outliers]),
        "outliers": outliers,
        "per_class": [
            _one_class(name, name in scored.classes, label[truth == name], rejected[truth == name])
            for name in (*scored.classes, *natural_order(truth[~known]))
        ],
    }


def _one_class(name: str, known: bool, label: np.ndarray, rejected: np.ndarray) -> dict[str, Any]:
    wrong, counts = np.unique(label[label != name], return_counts=True)
    return {
        "name": name,
        "known": known,
        "images": len(label),
        "accuracy": share(label == name) if known else None,
        "rejected": share(rejected),
        "mistaken_for": str(wrong[counts.argmax()]) if len(wrong) else None,
    }


def _mean(values: list[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return float(np.mean(present)) if present else None


def share(mask: Bool[np.ndarray, " images"]) -> float | None:
    return float(mask.mean()) if len(mask) else None


def auroc(known_scores: Scores, unknown_scores: Scores) -> float | None:
    """The chance that an unknown image scores above a known one. A tie counts as half."""
    if not len(known_scores) or not len(unknown_scores):
        return None
    from sklearn.metrics import roc_auc_score  # slow to import, and `predict` never needs it

    return float(roc_auc_score(*_truth_and_scores(known_scores, unknown_scores)))


def aupr(known_scores: Scores, unknown_scores: Scores) -> float | None:
    """The average precision of finding the unknown images. By chance it is their share."""
    if not len(known_scores) or not len(unknown_scores):
        return None
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(*_truth_and_scores(known_scores, unknown_scores)))


def _truth_and_scores(known_scores: Scores, unknown_scores: Scores) -> tuple[np.ndarray, Scores]:
    scores = np.concatenate([known_scores, unknown_scores])
    # scikit-learn refuses scores that are not finite, which would lose a finished run's results.
    scores = np.nan_to_num(scores.astype(np.float64), nan=1e300, posinf=1e299, neginf=-1e299)
    return np.arange(len(scores)) >= len(known_scores), scores


def oscr(known_scores: Scores, correct: np.ndarray, unknown_scores: Scores) -> float | None:
    """The area under the open-set classification rate curve (Dhamija et al., 2018).

    Over all cutoffs, that curve plots the share of known images let in and classified correctly
    against the share of unknown images let in. So it is the correct images' ROC curve, scaled.
    """
    if not len(known_scores) or not len(unknown_scores):
        return None
    return float(correct.mean()) * (auroc(known_scores[correct], unknown_scores) or 0)


def calibration_error(confidence: Scores, correct: np.ndarray) -> float | None:
    """The expected calibration error (Guo et al., 2017), over bins of equal width."""
    if not len(confidence):
        return None
    bins = np.searchsorted(np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS, confidence)
    return float(abs(np.bincount(bins, correct - confidence)).sum() / len(confidence))


def fpr95(known_scores: Scores, unknown_scores: Scores) -> float | None:
    """The share of unknown images let in by the lowest cutoff that lets in 95% of known ones."""
    if not len(known_scores):
        return None
    needed = (19 * len(known_scores) + 19) // 20  # rounded up, in whole numbers
    return share(np.asarray(unknown_scores) <= np.sort(known_scores)[needed - 1])


def binomial_interval(hits: int, count: int) -> list[float] | None:
    """Clopper and Pearson's exact 95% interval for the share `hits / count`."""
    if not count:
        return None
    from scipy.stats import binomtest  # slow to import, and `predict` never needs it

    return [float(end) for end in binomtest(hits, count).proportion_ci()]
