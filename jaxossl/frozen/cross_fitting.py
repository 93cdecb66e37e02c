"""Repeats the recipe without each fold's labels, to see how those would fare as new images."""

from collections.abc import Callable

import numpy as np
import scipy.special
from jaxtyping import Bool, Float, Int

from jaxossl.frozen.folds import FoldFit, FoldFitter
from jaxossl.frozen.geometry import Features
from jaxossl.frozen.labels import NEVER

CLASS_FOLDS = 6  # fits that lack whole classes
Output = Callable[[FoldFit, Features], np.ndarray]


class CrossFit:
    """The fit on all labels, and one for each fold.

    Attributes:
        hidden: The labels that some fit did not see.
        held_out: Those of them that count as evidence: one of each group of copies.
    """

    def __init__(self, fitter: FoldFitter, most_folds: int) -> None:
        self.labels, self.folds = fitter.labels, fitter.labels.folds(most_folds)
        self.hidden = self.folds != NEVER
        self.held_out = self.hidden & self.labels.first
        self.final = fitter(np.ones(len(self.folds), bool))
        self.fits = [fitter(self.folds != fold) for fold in range(self.folds.max() + 1)]

    def of_labels(self, output: Output) -> np.ndarray:
        """`output` for each label, from the fit that did not see it, if there is one."""
        features = self.labels.features
        values = [output(self.final, features[~self.hidden])]
        values += [output(fit, features[self.folds == fold]) for fold, fit in enumerate(self.fits)]
        return np.concatenate(values)[np.argsort(self.folds, kind="stable").argsort()]

    def of_pool(self, output: Output, pool: Features) -> np.ndarray:
        """`output` for the pool, which the folds' fits share. So it compares with `of_labels`."""
        fits = self.fits or [self.final]
        parts = np.array_split(pool, len(fits))
        return np.concatenate([output(fit, part) for fit, part in zip(fits, parts, strict=True)])


def as_if_unknown(fitter: FoldFitter, score: Output) -> Float[np.ndarray, " labels"]:
    """Scores of labels from fits that lack their whole class, as unknown images would get."""
    labels, scores = fitter.labels, [np.zeros(0, np.float32)]
    # Each fit must keep two classes. Of many, it lacks a tenth.
    for part in range(min(fitter.classes, CLASS_FOLDS) if fitter.classes > 2 else 0):
        hidden = labels.classes % max(CLASS_FOLDS, min(fitter.classes, 10)) == part
        scored = labels.features[hidden & labels.first & labels.like_pool]
        scores.append(score(fitter(~hidden), scored))
    return np.concatenate(scores)


def on_final_scale(
    held_out: Float[np.ndarray, " held_out"],
    pool_in_folds: Float[np.ndarray, " pool"],
    pool: Float[np.ndarray, " pool"],
) -> Float[np.ndarray, " held_out"]:
    """Scores from the folds, moved so that each keeps its rank in the pool under the final fit.

    A fold has fewer labels, so it finds every image less familiar. With two labels a class, its
    scores as they are would give a cutoff that flags almost nothing.
    """
    before, after = np.sort(pool_in_folds), np.sort(pool)
    moved = held_out + np.interp(held_out, before, after - before)
    # Ranks from the folds still run a little high, the more so with few labels. This is by how
    # much they did on the collections of docs/results.md.
    return moved - moved.std() * min(0.17, 0.7 / len(moved) ** 0.5)


def clearly_worse(right: Bool[np.ndarray, " n"], right_before: Bool[np.ndarray, " n"]) -> bool:
    """Whether the first classifier is worse, by a sign test on the images where the two differ."""
    lost, won = (right_before & ~right).sum(), (right & ~right_before).sum()
    return bool(lost - won > 1.5 * (lost + won) ** 0.5)


def confidence_scale(
    logits: Float[np.ndarray, "n classes"], labels: Int[np.ndarray, " n"]
) -> float:
    """The factor on the logits under which the held-out labels are likeliest.

    A prior around 0.4, which suits photos, keeps a few easy labels from driving it up.
    """
    scales = np.geomspace(0.02, 2, 41)
    losses = [
        2 * np.log(scale / 0.4) ** 2
        - scipy.special.log_softmax(scale * logits, axis=1)[np.arange(len(labels)), labels].sum()
        for scale in scales
    ]
    return float(scales[np.argmin(losses)])
