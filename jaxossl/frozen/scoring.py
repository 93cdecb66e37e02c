"""The detector, put together from the cross-fits, and the scores that calibrate it."""

from dataclasses import replace

import numpy as np

from jaxossl.frozen.cross_fitting import CrossFit, as_if_unknown, on_final_scale
from jaxossl.frozen.detector import FrozenDetector
from jaxossl.frozen.folds import MAX_REFERENCES, FoldFit, FoldFitter
from jaxossl.frozen.geometry import Features
from jaxossl.frozen.mixing import allowances, mix_scores


def fit_detector(fits: CrossFit, fitter: FoldFitter) -> FrozenDetector:
    """The final fit's raw scores, mixed by how they spread over the held-out labels."""

    def raw(fit: FoldFit, features: Features) -> np.ndarray:
        return fit.raw_scores(features)

    counts, pool = fitter.labels.counts, fitter.pool
    of_labels, of_pool = fits.of_labels(raw)[fits.held_out], fits.of_pool(raw, pool)
    per_class = min(counts.sum(), MAX_REFERENCES) / len(counts)
    mix = mix_scores(of_labels, of_pool if fitter.uses_pool else None, per_class)
    kernel, bias = fits.final.classifier
    guesses = (pool @ kernel + bias).argmax(axis=1)
    allowed = allowances(
        counts, mix, of_labels, fits.labels.classes[fits.held_out], of_pool, guesses
    )
    return FrozenDetector(fits.final.raw_scores, *mix, fitter.answered, allowed)


def scores_to_calibrate(
    fits: CrossFit, fitter: FoldFitter, detector: FrozenDetector, pool: Features
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The unknown scores of the labels as new images, of `pool`, and of labels as unknown ones."""

    def score(fit: FoldFit, features: Features) -> np.ndarray:
        every_class = len(fit.classifier[1]) == fitter.classes
        allowed = detector.allowances if every_class else None
        return replace(detector, signs=fit.raw_scores, allowances=allowed).score(features)

    scores, pool_scores = fits.of_labels(score), detector.score(pool)
    if not fitter.uses_pool:
        return scores, pool_scores, np.zeros(0)
    if fits.hidden.any():
        in_folds = fits.of_pool(score, pool)
        scores[fits.hidden] = on_final_scale(scores[fits.hidden], in_folds, pool_scores)
    # Answers of `unknown` raise the scores of unknown images, but not those of a hidden class.
    hidden_classes = np.zeros(0) if len(fitter.answered) else as_if_unknown(fitter, score)
    return scores, pool_scores, hidden_classes
