"""From features to a classifier, an unknown score, its cutoff and the pool's unknown share.

The recipe runs once on all labels and once for each fold without that fold's. The folds' logits
and scores calibrate everything, so no label is lost to holding out.
"""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int
from threadpoolctl import threadpool_limits

from jaxossl.calibration.cutoff import HELD_OUT, Cutoff
from jaxossl.calibration.share import Share, estimate_share
from jaxossl.errors import InputError
from jaxossl.frozen.calibration import choose_cutoff, clearly_worse, confidence_scale
from jaxossl.frozen.classifier import Affine
from jaxossl.frozen.detector import FrozenDetector
from jaxossl.frozen.folds import MAX_REFERENCES, MIN_POOL, FoldFitter
from jaxossl.frozen.geometry import Features, distinct_rows
from jaxossl.frozen.mixing import mix_scores
from jaxossl.frozen.settings import FrozenSettings
from jaxossl.models.heads import UnitLinear
from jaxossl.vectors import ANY_LENGTH, unit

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
        share: The pool's unknown share, with its 95% interval.
        labeled_logits: Each from a fit that did not see the image's label, where `held_out`.
        labeled_scores: The unknown scores from the same fits.
        held_out: False for a class's only label, which cannot be hidden.
        held_out_accuracy: Of those logits. None if no label could be hidden.
        labels_only_accuracy: The same for logistic regression without the pool.
        notes: Sentences for the user.
    """

    head: UnitLinear
    head_params: dict[str, np.ndarray]
    detector: FrozenDetector
    cutoff: Cutoff
    share: Share
    labeled_logits: Float[np.ndarray, "labeled classes"]
    labeled_scores: Float[np.ndarray, " labeled"]
    held_out: Bool[np.ndarray, " labeled"]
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
) -> FrozenFit:
    """Screen and self-train on fixed features. Only their direction counts, not their length.

    Args:
        labeled: The labeled images' features, of shape (images, width).
        labels: Class numbers from 0, with every class present.
        pool: The unlabeled images' features. It may be empty.
        declared_unknown: The pool images that the user answered `unknown` for.
        seed: Draws the pool images to fit on, and the folds.
        settings: The cutoff's aim and the sizes of the fit.
    """
    labeled, labels = _directions(labeled), np.asarray(labels)
    declared = np.zeros(len(pool), bool) if declared_unknown is None else declared_unknown
    pool = pool if len(pool) else labeled[:0]
    _check(labeled, labels, pool)
    rng = np.random.default_rng(seed)
    rows, back = _shuffled_without_repeats(labeled, labels, rng)
    labeled, labels = labeled[rows], labels[rows]

    def draw(rows: np.ndarray, most: int) -> tuple[np.ndarray, Features]:
        rows = rng.permutation(rows)[:most]
        return rows, _directions(pool[rows])

    drawn, candidates = draw(np.arange(len(pool)), settings.anchors)
    distinct = distinct_rows(candidates, labeled)
    sample = candidates[distinct]
    _, answered = draw(np.flatnonzero(declared), MAX_REFERENCES)
    fitter = FoldFitter(
        labeled, labels, sample, declared[drawn[distinct]], answered, settings.regression_c
    )

    final = fitter(np.ones(len(labels), bool))
    folds = _folds(labels, settings.folds if len(labels) < MANY_LABELS else min(3, settings.folds))
    held_out = folds >= 0
    passes = [(~held_out, final)]
    passes += [(folds == fold, fitter(folds != fold)) for fold in range(folds.max() + 1)]
    place = np.concatenate([np.flatnonzero(hidden) for hidden, _ in passes]).argsort()

    def cross_fitted(values: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(values)[place]

    alone = cross_fitted([_logits(fit.regression, labeled[hidden]) for hidden, fit in passes])
    logits = cross_fitted([_logits(fit.classifier, labeled[hidden]) for hidden, fit in passes])
    raw = cross_fitted([fit.raw_scores(labeled[hidden]) for hidden, fit in passes])
    right_alone, right = ((x.argmax(1) == labels)[held_out] for x in (alone, logits))
    classifier, notes = final.classifier, []
    if clearly_worse(right, right_alone):
        classifier, logits, right = final.regression, alone, right_alone
        notes.append("The pool lowered the held-out accuracy, so the classifier uses labels alone.")
    scale = confidence_scale(logits[held_out], labels[held_out])

    # The folds' fits give slightly higher scores than the final one. They scored the held-out
    # labels, so they score the pool too, which keeps the two comparable.
    fits = [fit for _, fit in passes[1:]] or [final]
    parts = np.array_split(sample, len(fits))
    raw_pool = np.concatenate([fit.raw_scores(x) for fit, x in zip(fits, parts, strict=True)])
    per_class = len(final.raw_scores.labeled) / fitter.classes
    weights, offsets = mix_scores(raw[held_out], raw_pool if fitter.uses_pool else None, per_class)
    detector = FrozenDetector(final.raw_scores, weights, offsets, fitter.answered)
    scores = cross_fitted(
        [replace(detector, signs=fit.raw_scores).score(labeled[hidden]) for hidden, fit in passes]
    )
    cutoff = choose_cutoff(scores[held_out], detector.score(sample), settings.keep)
    share = estimate_share(
        raw[held_out] @ weights[:, 0],
        labels[held_out],
        raw_pool @ weights[:, 0],
        _logits(classifier, sample).argmax(1),
    )
    return FrozenFit(
        head=UnitLinear(fitter.classes),
        head_params={"kernel": scale * classifier[0], "bias": scale * classifier[1]},
        detector=detector,
        cutoff=cutoff,
        share=share,
        labeled_logits=scale * logits[back],
        labeled_scores=scores[back],
        held_out=held_out[back],
        held_out_accuracy=float(right.mean()) if len(right) else None,
        labels_only_accuracy=float(right_alone.mean()) if len(right) else None,
        notes=(*notes, *_notes(held_out, len(candidates), len(sample), cutoff, share)),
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


def _shuffled_without_repeats(
    labeled: Features, labels: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Rows to use, and each row's place among them. A repeat would leak its label to a fold."""
    first: dict[tuple[bytes, int], int] = {}
    keys = [(x.tobytes(), label) for x, label in zip(labeled, labels, strict=True)]
    originals = [first.setdefault(key, row) for row, key in enumerate(keys)]
    rows = rng.permutation(list(first.values()))
    order = rows.argsort()
    return rows, order[np.searchsorted(rows[order], originals)]


def _folds(labels: np.ndarray, count: int) -> Int[np.ndarray, " labeled"]:
    """Each label's fold, dealt class by class. A class's only label gets -1."""
    order = np.argsort(labels, kind="stable")
    order = order[np.bincount(labels)[labels[order]] > 1]
    folds = np.full(len(labels), -1)
    # No more folds than labels a class, so that each fold takes from all classes alike.
    folds[order] = np.arange(len(order)) % min(count, int(np.bincount(labels).max()))
    return folds


def _logits(affine: Affine, features: Features) -> Float[np.ndarray, "images classes"]:
    return features @ affine[0] + affine[1]


def _notes(
    held_out: np.ndarray, drawn: int, distinct: int, cutoff: Cutoff, share: Share
) -> list[str]:
    notes = []
    if drawn and distinct < MIN_POOL:
        notes.append(
            f"The pool has too few distinct images to learn from ({distinct}; it takes "
            f"{MIN_POOL}), so the model rests on the labels alone."
        )
    if distinct < 0.9 * drawn:
        notes.append(
            f"{1 - distinct / drawn:.0%} of the pool nearly copies labeled or other pool images. "
            "The copies are scored, but left out of the fit and of the unknown share."
        )
    if not held_out.all():
        notes.append(
            f"Classes with a single label ({(~held_out).sum()}) are missing from the held-out "
            "accuracy, the cutoff and the unknown share. Label a second image of each."
        )
    if cutoff.source != HELD_OUT or (cutoff.kept_low or 0) < 0.8:
        notes.append(
            f"Only {held_out.sum()} labels could be held out, so the cutoff is rough. "
            "Label more images to settle it."
        )
    if share.low > 0.85:
        notes.append(
            "Nearly the whole pool looks unlike the labeled images. If it should not, the two may "
            "come from different cameras or pipelines: label some images from the pool itself."
        )
    return notes
