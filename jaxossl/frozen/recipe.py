"""From features to a classifier, an unknown score, its cutoff and the pool's unknown share.

The recipe runs once on all labels and once for each fold without that fold's. The folds' logits
and scores calibrate everything, so no label is lost to holding out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from threadpoolctl import threadpool_limits

from jaxossl.calibration.calibrate import calibrate
from jaxossl.calibration.cutoff import Cutoff
from jaxossl.calibration.evidence import FEWEST_POOL, Evidence
from jaxossl.calibration.near_copies import TIGHT_NOTE, may_be_one_video, unlike_labels
from jaxossl.calibration.share import Share
from jaxossl.calibration.tables import Calibration
from jaxossl.errors import InputError, some
from jaxossl.frozen.classifier import Affine
from jaxossl.frozen.cross_fitting import (
    CrossFit,
    Output,
    clearly_worse,
    confidence_scale,
)
from jaxossl.frozen.detector import FrozenDetector
from jaxossl.frozen.folds import MAX_REFERENCES, FoldFitter
from jaxossl.frozen.geometry import Features
from jaxossl.frozen.labels import Labels, arrange
from jaxossl.frozen.scoring import fit_detector, scores_to_calibrate
from jaxossl.frozen.settings import FrozenSettings
from jaxossl.models.heads import UnitLinear
from jaxossl.vectors import ANY_LENGTH, rows_among, unit

MANY_LABELS = 2000  # from here on there are three folds, to save time
_BATCH = 1024


@dataclass(frozen=True)
class FrozenFit:
    """What `fit_frozen` learned.

    Attributes:
        head: The classifier, a linear layer on unit-length features.
        head_params: Its kernel and bias.
        detector: Computes the unknown score.
        cutoff: An image is unknown when its score is above `cutoff.threshold`.
        calibration: Gives other cutoffs, and `p_correct`.
        share: The pool's unknown share, with its 95% interval.
        labeled_logits: Each from a fit that did not see the image's label, where `held_out`.
        labeled_scores: The unknown scores from the same fits.
        held_out: False for a class's only distinct label, which cannot be hidden, and for labels
            from another source where others come from the pool.
        held_out_count: The labels that the calibration rests on. Near-copies count once.
        held_out_accuracy: Of their logits, weighted to be like the pool. None without any.
        labels_only_accuracy: The same for logistic regression without the pool.
        notes: Sentences for the user.
    """

    head: UnitLinear
    head_params: dict[str, np.ndarray]
    detector: FrozenDetector
    cutoff: Cutoff
    calibration: Calibration
    share: Share
    labeled_logits: Float[np.ndarray, "labeled classes"]
    labeled_scores: Float[np.ndarray, " labeled"]
    held_out: Bool[np.ndarray, " labeled"]
    held_out_count: int
    held_out_accuracy: float | None
    labels_only_accuracy: float | None
    notes: tuple[str, ...]

    def apply(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """The logits and unknown scores of any number of images, in NumPy."""
        logits, scores = [], []
        for batch in np.array_split(features, len(features) // _BATCH + 1):
            x = _directions(batch)
            logits.append(x @ self.head_params["kernel"] + self.head_params["bias"])
            scores.append(self.detector.score(x))
        return np.concatenate(logits), np.concatenate(scores)


@threadpool_limits.wrap(1)  # many small products, on which BLAS threads mostly spin
def fit_frozen(
    labeled: Features,
    labels: Int[np.ndarray, " labeled"],
    pool: Features,
    declared_unknown: Bool[np.ndarray, " pool"] | None = None,
    seed: int = 0,
    settings: FrozenSettings = FrozenSettings(),  # noqa: B008 (it is immutable)
    class_names: Sequence[str] | None = None,
) -> FrozenFit:
    """Screen and self-train on fixed features. Only their direction counts, not their length.

    Args:
        labeled: The labeled images' features, of shape (images, width).
        labels: Class numbers from 0, with every class present.
        pool: The unlabeled images' features. It may be empty.
        declared_unknown: The pool images that the user answered `unknown` for.
        seed: Draws the pool images to fit on, and the folds.
        settings: The cutoff's aim and the sizes of the fit.
        class_names: For the notes, which otherwise give numbers.
    """
    raw, labeled, labels = np.asarray(labeled), _directions(labeled), np.asarray(labels)
    declared = np.zeros(len(pool), bool) if declared_unknown is None else declared_unknown
    pool = np.asarray(pool) if len(pool) else labeled[:0]
    _check(labeled, labels, pool)
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(labels))

    def draw(rows: np.ndarray, most: int) -> tuple[np.ndarray, Features]:
        rows = rng.permutation(rows)[:most]
        return rows, _directions(pool[rows])

    drawn, candidates = draw(np.arange(len(pool)), settings.anchors)
    distinct = unlike_labels(candidates, labeled, labels)
    sample, (_, answered) = candidates[distinct], draw(np.flatnonzero(declared), MAX_REFERENCES)
    given = arrange(labeled[order], labels[order], sample)
    fitter = FoldFitter(given, sample, declared[drawn[distinct]], answered, settings.regression_c)
    fits = CrossFit(fitter, settings.folds if len(labels) < MANY_LABELS else min(3, settings.folds))
    held_out, truth = fits.held_out, given.classes[fits.held_out]

    def logits_of(kind: str) -> Output:
        return lambda fit, features: _logits(getattr(fit, kind), features)

    right_alone, right = (
        fits.of_labels(logits_of(kind))[held_out].argmax(axis=1) == truth
        for kind in ("regression", "classifier")
    )
    kind, notes = "classifier", list(given.notes)
    if clearly_worse(right, right_alone):
        kind, right = "regression", right_alone
        notes.append("The pool lowered the held-out accuracy, so the classifier uses labels alone.")
    classifier, logits = getattr(fits.final, kind), fits.of_labels(logits_of(kind))
    scale = confidence_scale(logits[held_out], truth)

    detector = fit_detector(fits, fitter)
    scores, pool_scores, hidden_classes = scores_to_calibrate(fits, fitter, detector, sample)
    evidence = Evidence(
        held_out=scores[held_out],
        held_out_classes=truth,
        held_out_logits=scale * logits[held_out],
        held_out_in_pool=rows_among(raw, pool)[order[np.flatnonzero(held_out)]],
        # A class's two labels are each scored by their distance to the other.
        independence=0.6 if np.median(given.counts) <= 2 else 1.0,
        pool=pool_scores,
        pool_logits=scale * _logits(classifier, sample),
        fold_logits=scale * fits.of_pool(logits_of(kind), sample),
        as_if_unknown=hidden_classes,
        # With nothing to standardise by, the score is a mean of cosines, so 1 flags no image.
        trained=scores if fitter.uses_pool else np.ones(1),
    )
    found, back = calibrate(evidence), order.argsort()
    labels_only = None
    if found.accuracy is not None:
        labels_only = float(np.clip(found.accuracy - right.mean() + right_alone.mean(), 0, 1))
    return FrozenFit(
        head=UnitLinear(fitter.classes),
        head_params={"kernel": scale * classifier[0], "bias": scale * classifier[1]},
        detector=detector,
        cutoff=found.calibration.cutoff(settings.keep),
        calibration=found.calibration,
        share=found.share or Share(0.0, 0.0, 1.0),
        labeled_logits=scale * logits[back],
        labeled_scores=scores[back],
        held_out=fits.hidden[back],
        held_out_count=found.count,
        held_out_accuracy=found.accuracy,
        labels_only_accuracy=labels_only,
        notes=(*notes, *found.notes, *_notes(given, len(drawn), len(sample), class_names)),
    )


def _directions(features: Features) -> Features:
    return unit(np.asarray(features, np.float32), ANY_LENGTH)


def _check(labeled: Features, labels: np.ndarray, pool: Features) -> None:
    classes = np.unique(labels)
    if len(classes) < 2:
        raise InputError(f"The labels name {len(classes)} class. Label at least two.")
    if len(labels) != len(labeled) or not np.array_equal(classes, np.arange(len(classes))):
        raise InputError("Give one label for each labeled row, numbered from 0 without gaps.")
    if labeled.shape[1:] != pool.shape[1:]:
        raise InputError(
            f"The labeled features have shape {labeled.shape} and the pool's {pool.shape}. "
            "Embed both with the same model."
        )


def _logits(affine: Affine, features: Features) -> Float[np.ndarray, "images classes"]:
    return features @ affine[0] + affine[1]


def _notes(given: Labels, drawn: int, distinct: int, names: Sequence[str] | None) -> list[str]:
    notes = []
    if distinct < FEWEST_POOL and may_be_one_video(given.features, given.classes):
        notes.append(TIGHT_NOTE)
    if drawn and distinct < FEWEST_POOL:
        notes.append(
            f"The pool has too few distinct images to learn from ({distinct}; it takes "
            f"{FEWEST_POOL}), so the model rests on the labels alone."
        )
    if distinct < 0.9 * drawn:
        notes.append(
            f"{1 - distinct / drawn:.0%} of the pool nearly copies labeled or other pool images. "
            "The copies are scored, but left out of the fit and of the unknown share."
        )
    if len(single := np.flatnonzero(given.counts == 1)):
        listed = some([str(k if names is None else names[k]) for k in single.tolist()])
        notes.append(
            f"Classes with a single distinct label ({listed}) are missing from the held-out "
            "accuracy, the cutoff and the unknown share. Label another image of each."
        )
    return notes
