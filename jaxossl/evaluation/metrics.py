"""Open-set metrics, as fractions. What cannot be computed is None."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxossl.data.labels import natural_order
from jaxossl.evaluation.scored import Scored

Scores = Float[np.ndarray, " _images"]
MEASURES = (
    "accuracy",
    "auroc",
    "fpr95",
    "open_accuracy",
    "known_rejected",
    "known_rejected_interval",
    "unknown_rejected",
    "images",
    "known_images",
    "unknown_images",
    "per_class",
)


def measure(scored: Scored) -> dict[str, Any]:
    """The `MEASURES` of labeled images. A label that the model lacks counts as unknown."""
    truth = scored.images.labels
    assert truth is not None
    known = np.isin(truth, scored.classes)
    label, rejected, score = scored.label, scored.is_unknown, scored.unknown_score
    correct = label == truth

    recalls = [share((correct & ~rejected)[truth == name]) for name in scored.classes]
    present = [recall for recall in (*recalls, share(rejected[~known])) if recall is not None]
    return {
        "accuracy": share(correct[known]),
        "auroc": auroc(score[known], score[~known]),
        "fpr95": fpr95(score[known], score[~known]),
        "open_accuracy": float(np.mean(present)) if present else None,
        "known_rejected": share(rejected[known]),
        "known_rejected_interval": binomial_interval(int(rejected[known].sum()), int(known.sum())),
        "unknown_rejected": share(rejected[~known]),
        "images": len(truth),
        "known_images": int(known.sum()),
        "unknown_images": int((~known).sum()),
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


def share(mask: Bool[np.ndarray, " images"]) -> float | None:
    return float(mask.mean()) if len(mask) else None


def auroc(known_scores: Scores, unknown_scores: Scores) -> float | None:
    """The chance that an unknown image scores above a known one. A tie counts as half."""
    if not len(known_scores) or not len(unknown_scores):
        return None
    from sklearn.metrics import roc_auc_score  # slow to import, and `predict` never needs it

    scores = np.concatenate([known_scores, unknown_scores])
    # scikit-learn refuses scores that are not finite, which would lose a finished run's results.
    scores = np.nan_to_num(scores.astype(np.float64), nan=1e300, posinf=1e299, neginf=-1e299)
    return float(roc_auc_score(np.arange(len(scores)) >= len(known_scores), scores))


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
