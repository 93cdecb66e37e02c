import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxossl.errors import InputError
from jaxossl.frozen import FrozenSettings, SieveClassifier, fit_frozen

RNG = np.random.default_rng(0)
TRUTH = RNG.permutation(np.arange(300) % 5)  # classes 3 and 4 are never labeled
X = RNG.normal(size=(5, 16))[TRUTH] + 0.3 * RNG.normal(size=(300, 16))
KNOWN = TRUTH < 3
Y = np.where(KNOWN & (np.arange(300) < 80), TRUTH, -1)


@pytest.mark.filterwarnings("ignore:y holds only -1 and 1")
@parametrize_with_checks([SieveClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_it_classifies_the_known_rows_and_flags_the_others():
    sieve = SieveClassifier().fit(X, Y)
    assert sieve.classes_.tolist() == [0, 1, 2]
    assert_array_equal(sieve.predict(X[KNOWN]), TRUTH[KNOWN])
    assert roc_auc_score(~KNOWN, sieve.unknown_score(X)) > 0.99
    assert sieve.is_unknown(X[~KNOWN]).mean() > 0.95 and sieve.is_unknown(X[KNOWN]).mean() < 0.15
    assert sieve.unknown_share_ == pytest.approx((~KNOWN[Y < 0]).mean(), abs=0.15)


def test_its_parameters_reach_fit_frozen():
    settings = {"keep": 0.8, "anchors": 100, "folds": 3, "regression_c": 5.0}
    sieve = SieveClassifier(**settings, random_state=7).fit(X, Y)
    fit = fit_frozen(X[Y >= 0], Y[Y >= 0], X[Y < 0], seed=7, settings=FrozenSettings(**settings))
    assert_array_equal(sieve.decision_function(X), fit.apply(X)[0])
    assert_array_equal(sieve.unknown_score(X), fit.apply(X)[1])
    assert sieve.threshold_ == fit.cutoff.threshold


@pytest.mark.parametrize(
    ("names", "dtype"),
    [(["owl", "jay", "tit"], object), (["owl", "jay", "tit"], None), ([30, 10, 20], None)],
)
def test_classes_may_have_any_names(names, dtype):
    y = np.array([names[label] if label >= 0 else -1 for label in Y], dtype)
    sieve = SieveClassifier(folds=2, random_state=None).fit(X, y)
    assert sieve.classes_.tolist() == sorted(names)
    assert sieve.predict(X[KNOWN]).tolist() == [names[label] for label in TRUTH[KNOWN]]
    assert sieve.score(X, y) == 1


def test_a_grid_search_scores_only_the_labeled_rows():
    pipeline = make_pipeline(Normalizer(), SieveClassifier(folds=2))
    folds = KFold(2, shuffle=True, random_state=0)
    search = GridSearchCV(pipeline, {"sieveclassifier__anchors": [0, 50]}, cv=folds).fit(X, Y)
    assert search.best_score_ == 1


def test_minus_one_and_one_alone_are_two_classes_with_a_warning():
    y = np.where(TRUTH == 0, 1, -1)
    with pytest.warns(UserWarning, match="taken as two classes"):
        sieve = SieveClassifier(folds=2).fit(X, y)
    assert sieve.score(X[y < 0], y[y < 0]) == 1


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({}, np.full(300, -1), "-1 in every row"),
        ({}, np.minimum(Y, 0), "1 class"),
        ({"keep": 95}, Y, "keep is 95"),
    ],
)
def test_bad_input_is_refused(settings, y, message):
    with pytest.raises(InputError, match=message):
        SieveClassifier(**settings).fit(X, y)
