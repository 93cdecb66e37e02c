"""The frozen mode as a scikit-learn estimator."""

import numbers
import warnings
from typing import Self

import numpy as np
import scipy.special
import sklearn.utils.validation
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets

from jaxossl.data.labels import label_text, missing_marks
from jaxossl.errors import InputError
from jaxossl.frozen.recipe import fit_frozen
from jaxossl.frozen.settings import FrozenSettings

# Before version 1.6, scikit-learn had this function as a method.
_validate = getattr(sklearn.utils.validation, "validate_data", None) or BaseEstimator._validate_data


class SieveClassifier(ClassifierMixin, BaseEstimator):
    """A semi-supervised classifier of embeddings that also flags those of unknown classes.

    The unlabeled rows may hold classes that no label names. Only a row's direction counts, not
    its length. `predict` always gives the best known class; `is_unknown` says where to distrust it.

    ```python
    sieve = SieveClassifier().fit(X, y)  # y is -1 where a row has no label
    labels = np.where(sieve.is_unknown(X_new), -1, sieve.predict(X_new))
    ```

    Args:
        keep: The share of known rows that the cutoff should keep.
        anchors: The most unlabeled rows to fit on. Memory grows with its square.
        folds: Of the cross-fitting, which scores each labeled row without its label.
        regression_c: scikit-learn's C for the logistic regression.
        random_state: Draws the unlabeled rows and the folds.

    Attributes:
        classes_: The known classes, sorted.
        threshold_: A row is unknown when its `unknown_score` is above this.
        unknown_share_: The estimated share of unknown rows among the unlabeled ones.
        result_: What `fit_frozen` returned, with the held-out accuracy, intervals and notes.
    """

    def __init__(
        self,
        *,
        keep: float = FrozenSettings.keep,
        anchors: int = FrozenSettings.anchors,
        folds: int = FrozenSettings.folds,
        regression_c: float = FrozenSettings.regression_c,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.keep = keep
        self.anchors = anchors
        self.folds = folds
        self.regression_c = regression_c
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn from labeled and unlabeled rows together.

        Args:
            X: Embeddings, of shape (rows, width).
            y: Each row's class, as a number or a name, and -1, None or NaN where it has none.
        """
        settings = FrozenSettings(
            keep=self.keep, anchors=self.anchors, folds=self.folds, regression_c=self.regression_c
        )
        marked = _with_minus_one(y)
        features, targets = _validate(self, X, marked, dtype=np.float32)
        unlabeled = _is_unlabeled(targets)
        if (
            set(targets.tolist()) == {-1, 1} and marked is y
        ):  # as one class and a pool, nothing could be learned
            warnings.warn(
                "y holds only -1 and 1, so they are taken as two classes. If -1 means unlabeled, "
                "label rows of a second class.",
                stacklevel=2,
            )
            unlabeled[:] = False
        if unlabeled.all():
            raise InputError("y is -1 in every row. Label rows of at least two classes.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique")  # few labels are the point
            check_classification_targets(targets[~unlabeled])
        classes, labels = np.unique(targets[~unlabeled], return_inverse=True)

        self.result_ = fit_frozen(
            features[~unlabeled], labels, features[unlabeled], seed=self._seed(), settings=settings
        )
        self.classes_ = classes
        self.threshold_ = self.result_.cutoff.threshold
        self.unknown_share_ = self.result_.share.estimate
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The best known class of each row, also where the row is unknown."""
        best = self._apply(X)[0].argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probability of each of `classes_`, given that the row is of a known class."""
        return scipy.special.softmax(self._apply(X)[0].astype(np.float64), axis=1)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """The logits. With two classes, one number a row: the log-odds of the second."""
        logits = self._apply(X)[0]
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def unknown_score(self, X: ArrayLike) -> np.ndarray:
        """One number a row. Higher means more likely of an unknown class."""
        return self._apply(X)[1]

    def is_unknown(self, X: ArrayLike) -> np.ndarray:
        """Whether each row's `unknown_score` is above `threshold_`."""
        return self.unknown_score(X) > self.threshold_

    def p_correct(self, X: ArrayLike) -> np.ndarray:
        """The chance that each row is of a known class, and that `predict` gives the right one."""
        logits, scores = self._apply(X)
        return self.result_.calibration.p_correct(logits, scores)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy on the labeled rows, so that cross-validation can take the `y` of `fit`."""
        predicted, targets = self.predict(X), sklearn.utils.column_or_1d(_with_minus_one(y))
        sklearn.utils.check_consistent_length(predicted, targets, sample_weight)
        labeled = ~_is_unlabeled(targets) | _is_unlabeled(self.classes_).any()
        if not labeled.any():
            raise InputError("y is -1 in every row, so there is no accuracy. Give labeled rows.")
        weights = None if sample_weight is None else np.asarray(sample_weight)[labeled]
        return float(accuracy_score(targets[labeled], predicted[labeled], sample_weight=weights))

    def _apply(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        sklearn.utils.validation.check_is_fitted(self, "result_")
        return self.result_.apply(_validate(self, X, dtype=np.float32, reset=False))

    def _seed(self) -> int:
        """A number is the seed itself, so that it gives what `fit_frozen` gives."""
        generator = sklearn.utils.check_random_state(self.random_state)
        if isinstance(self.random_state, numbers.Integral):
            return int(self.random_state)
        return int(generator.randint(2**31 - 1))


def _with_minus_one(y: ArrayLike) -> ArrayLike:
    """With -1 for each other mark of a missing label, which scikit-learn would refuse or learn."""
    array = np.asarray(y)
    if not array.ndim or array.dtype.kind not in "OUf":
        return y
    cells = array.ravel().tolist()
    texts = [label_text(cell) for cell in cells]
    if not (marks := missing_marks(set(texts)) - {"-1"}):
        return y
    marked = [-1 if text in marks else cell for cell, text in zip(cells, texts, strict=True)]
    return np.reshape(marked, array.shape)


def _is_unlabeled(targets: np.ndarray) -> np.ndarray:
    # In a list of class names, NumPy turns -1 into text.
    return np.array([target in (-1, "-1") for target in targets.tolist()], bool)
