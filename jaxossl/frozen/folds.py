"""One pass of the frozen recipe on a subset of the labels. Cross-fitting repeats it."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special
from jaxtyping import Bool, Int

from jaxossl.calibration.evidence import FEWEST_POOL
from jaxossl.frozen.classifier import Affine, regress, self_train
from jaxossl.frozen.detector import VOTE_SHARPNESS, Points, Signs, answer_evidence
from jaxossl.frozen.geometry import Features, evening_weights, fit_projection
from jaxossl.frozen.labels import Labels
from jaxossl.scores.graph import Graph
from jaxossl.vectors import unit

MAX_REFERENCES = 2000  # labeled images that the detector keeps


@dataclass(frozen=True)
class FoldFit:
    """The classifier without and with the pool, and what computes the raw unknown scores."""

    regression: Affine
    classifier: Affine
    raw_scores: Signs


class FoldFitter:
    """Fits each fold. What needs no label is computed once, and all folds share it.

    All features have unit length.

    Args:
        pool: The pool images to fit on.
        pool_answered: Which of them were answered `unknown`.
        answered: The images with that answer, in `pool` or not.
    """

    def __init__(
        self,
        labels: Labels,
        pool: Features,
        pool_answered: Bool[np.ndarray, " pool"],
        answered: Features,
        regression_c: float,
    ) -> None:
        self.labels, self.regression_c = labels, regression_c
        self.classes, labeled = len(labels.counts), labels.features
        # It suits the images that it was fitted to a little better, so all labels are among them.
        distinct, classes = labeled[labels.first], labels.classes[labels.first]
        weights = np.r_[np.ones(len(distinct)), evening_weights(pool, distinct, classes)]
        every = np.concatenate([distinct, pool])
        self.projection = fit_projection(every, weights.astype(np.float32), self.classes)
        self.labeled_points, self.answered = self.projection(labeled), self.projection(answered)
        self.uses_pool = len(pool) >= FEWEST_POOL
        if not self.uses_pool:  # a placeholder of weight 0 keeps the arrays from being empty
            pool, pool_answered = labeled[:1], np.ones(1, bool)
        self.pool, self.pool_answered = pool, pool_answered
        self.points = self.projection(pool)
        self.graph = Graph.of(self.labeled_points, self.points) if self.uses_pool else None
        gram = np.exp(VOTE_SHARPNESS * (self.points @ self.points.T - 1))
        gram[np.diag_indices_from(gram)] += 1
        self.inverse_gram = scipy.linalg.inv(gram, overwrite_a=True)

    def __call__(self, shown: Bool[np.ndarray, " labeled"]) -> FoldFit:
        """Learn from the labels that are `shown`. The fit numbers only the classes among them."""
        labeled = self.labels.features[shown]
        present, labels = np.unique(self.labels.classes[shown], return_inverse=True)
        shares = self.labels.shares[shown]
        counts = np.bincount(labels, shares)
        points, references = self.labeled_points[shown], _references(labels, shares)
        known, surely_known = self._how_known(shown & self.labels.first, points[references])
        # Each class weighs the same, or one with few labels would lose its images to the others.
        balance = (counts.mean() / counts)[labels]
        regression = regress(labeled, labels, self.regression_c * shares * balance)
        neighbours = self.graph.nodes if self.graph else scipy.sparse.eye_array(1)
        classifier, means = self_train(
            labeled, labels, shares, self.pool, known, neighbours, regression
        )
        classifier = classifier if self.uses_pool else regression

        soft_labels = scipy.special.softmax(2 * (self.pool @ classifier[0] + classifier[1]), axis=1)
        # Not quite the pool's mix, because unknown images inflate the classes that they resemble.
        mix = (known @ soft_labels + 1) ** 0.8
        of_class = np.bincount(labels[references], shares[references])
        weights = shares[references] * (mix / mix.sum() / of_class)[labels[references]]
        sums = [shares[labels == k] @ points[labels == k] for k in range(len(present))]
        votes = self.inverse_gram @ surely_known
        raw_scores = Signs(
            space=self.projection,
            anchors=self.points,
            votes=votes,
            own_votes=votes * (1 / self.inverse_gram.diagonal() - 1),
            labeled=points[references],
            labeled_weights=weights.astype(np.float32),
            prototypes=unit(np.stack(sums)),
            class_means=means,
            labeled_features=labeled[references],
        )
        return FoldFit(regression, classifier, raw_scores)

    def _how_known(self, shown: np.ndarray, references: Points) -> tuple[np.ndarray, np.ndarray]:
        """Two weights in [0, 1] for each pool image: lenient to self-train, strict for the vote.

        The weight is 1 up to a quantile of the labeled images' graph scores, and then falls.
        """
        if self.graph is None:
            return np.zeros(1, np.float32), np.zeros(1, np.float32)
        classes = self.labels.classes
        labeled, pool = self.graph.scores(np.where(shown, classes, -1))
        # A class's only label has no classmate to be near. With no others, the pool sets the scale.
        paired = shown & self.labels.like_pool & (np.bincount(classes, shown) > 1)[classes]
        thresholds = (
            np.quantile(labeled[paired], [0.75, 0.5])
            if paired.any()
            else np.quantile(pool, [0.4, 0.25])
        )
        unanswered = np.exp(-answer_evidence(self.points, self.answered, references))
        weights = np.exp(2 * np.minimum(thresholds[:, None] - pool, 0)) * unanswered
        lenient, strict = np.where(self.pool_answered, 0, weights).astype(np.float32)
        return lenient, strict


def _references(labels: np.ndarray, shares: np.ndarray) -> Int[np.ndarray, " references"]:
    """As many labeled images of each class as the detector keeps, the most distinct first."""
    each, order = max(1, MAX_REFERENCES // (labels.max() + 1)), np.argsort(-shares, kind="stable")
    return np.concatenate([order[labels[order] == k][:each] for k in range(labels.max() + 1)])
