import dataclasses
import math

import numpy as np
import pytest
import scipy.special
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

from jaxossl.data.protocol import OUTLIERS
from jaxossl.evaluation.metrics import (
    MEASURES,
    aupr,
    auroc,
    binomial_interval,
    calibration_error,
    fpr95,
    measure,
    oscr,
)
from tests.evaluation import made

tied_scores = st.lists(st.integers(0, 12), min_size=1, max_size=60).map(np.float32)


@given(tied_scores, tied_scores)
def test_auroc_counts_pairs_and_fpr95_matches_scikit_learn_with_ties(known, unknown):
    wins = [(u > k) + 0.5 * (u == k) for u in unknown for k in known]
    assert auroc(known, unknown) == pytest.approx(np.mean(wins))
    is_known = np.arange(len(known) + len(unknown)) < len(known)
    knownness = -np.concatenate([known, unknown])
    fpr, tpr, _ = sklearn.metrics.roc_curve(is_known, knownness, drop_intermediate=False)
    assert fpr95(known, unknown) == pytest.approx(fpr[np.argmax(tpr >= 0.95)])


@given(tied_scores, tied_scores, st.randoms())
def test_aupr_and_oscr_are_the_areas_under_their_curves(known, unknown, random):
    correct = np.array([random.random() < 0.6 for _ in known])
    precision_area = rate_area = 0
    for cutoff in range(13):
        if found := sum(unknown >= cutoff):
            precision = found / (found + sum(known >= cutoff))
            precision_area += np.mean(unknown == cutoff) * precision
        rates = [np.mean(correct & (known <= c)) for c in (cutoff - 1, cutoff)]
        rate_area += np.mean(unknown == cutoff) * np.mean(rates)
    assert aupr(known, unknown) == pytest.approx(precision_area)
    assert oscr(known, correct, unknown) == pytest.approx(rate_area)


def looped_calibration_error(confidence, correct):
    bins = [(k / 15 < confidence) & (confidence <= (k + 1) / 15) for k in range(15)]
    return sum(b.mean() * abs(correct[b].mean() - confidence[b].mean()) for b in bins if b.any())


@given(st.lists(st.tuples(st.integers(1, 30), st.booleans()), min_size=1))
def test_calibration_error_weighs_each_bins_gap(rows):
    confidence, correct = np.array([n / 30 for n, _ in rows]), np.array([hit for _, hit in rows])
    expected = looped_calibration_error(confidence, correct)
    assert calibration_error(confidence, correct) == pytest.approx(expected, abs=1e-12)


def test_scores_that_are_not_finite_rank_at_the_ends():
    assert auroc(np.float32([-np.inf, 1]), np.float32([0, np.inf, np.nan])) == pytest.approx(5 / 6)


@pytest.mark.parametrize(("hits", "count"), [(0, 1), (0, 30), (3, 60), (7, 7)])
def test_each_end_of_the_interval_leaves_a_tail_of_a_fortieth(hits, count):
    def chance(share, counts):
        return sum(math.comb(count, k) * share**k * (1 - share) ** (count - k) for k in counts)

    low, high = binomial_interval(hits, count)
    assert chance(low, range(hits, count + 1)) == pytest.approx(0.025) if hits else low == 0
    assert chance(high, range(hits + 1)) == pytest.approx(0.025) if hits < count else high == 1


def test_measures_match_scikit_learn():
    rng = np.random.default_rng(0)
    scored = made.scored(rng.integers(5, size=300))
    scored = dataclasses.replace(
        scored,
        logits=scored.logits + 4 * rng.normal(size=(300, 3)),
        unknown_score=scored.unknown_score + 0.5 * rng.normal(size=300),
    )
    truth = np.array([name if name in made.CLASSES else "?" for name in scored.images.labels])
    guess = np.array(made.CLASSES)[scored.logits.argmax(axis=1)]
    rejected, known = scored.unknown_score > 0.5, truth != "?"

    result = measure(scored)
    assert tuple(result) == MEASURES
    expected = {
        "accuracy": sklearn.metrics.accuracy_score(truth[known], guess[known]),
        "auroc": sklearn.metrics.roc_auc_score(~known, scored.unknown_score),
        "aupr": sklearn.metrics.average_precision_score(~known, scored.unknown_score),
        "oscr": np.mean(
            (guess == truth)[known, None]
            & (scored.unknown_score[known, None] < scored.unknown_score[~known])
        ),
        "calibration_error": looped_calibration_error(
            scipy.special.softmax(scored.logits, axis=1).max(axis=1)[known], (guess == truth)[known]
        ),
        "open_accuracy": sklearn.metrics.balanced_accuracy_score(
            truth, np.where(rejected, "?", guess)
        ),
        "known_rejected": 1 - sklearn.metrics.recall_score(known, ~rejected),
        "unknown_rejected": sklearn.metrics.recall_score(~known, rejected),
        "known_images": known.sum(),
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)

    confusion = sklearn.metrics.confusion_matrix(truth[known], guess[known])
    assert [row["name"] for row in result["per_class"]] == [*made.CLASSES, "new 0", "new 1"]
    for number, (row, counts) in enumerate(zip(result["per_class"], confusion, strict=False)):
        assert row["accuracy"] == pytest.approx(counts[number] / counts.sum())
        counts[number] = 0
        assert row["mistaken_for"] == made.CLASSES[counts.argmax()]


def test_test_outliers_are_measured_by_source_and_change_no_other_measure():
    def with_noise(kinds):
        scored = made.scored(kinds)
        noise = np.random.default_rng(0).normal(size=len(kinds))
        logits = 5 * np.eye(3)[kinds % 3]
        return dataclasses.replace(scored, logits=logits, unknown_score=noise + (kinds > 2))

    kinds = np.append(np.arange(100) % 4, [4] * 20 + [5] * 30)
    scored = with_noise(kinds)
    labels = [*scored.images.labels[:100], *[f"{OUTLIERS}a"] * 20, *[f"{OUTLIERS}b"] * 30]
    images = dataclasses.replace(scored.images, labels=np.array(labels))
    result, without = (
        measure(dataclasses.replace(scored, images=images)),
        measure(with_noise(kinds[:100])),
    )
    changed = {key for key in MEASURES if result[key] != without[key]}
    assert changed == {"images", "outlier_auroc", "outliers", "per_class"}

    rows = [(kinds < 3) | (kinds == kind) for kind in (4, 5)]
    areas = [sklearn.metrics.roc_auc_score(kinds[r] > 2, scored.unknown_score[r]) for r in rows]
    found = [(source["name"], source["images"], source["auroc"]) for source in result["outliers"]]
    assert found == [("a", 20, pytest.approx(areas[0])), ("b", 30, pytest.approx(areas[1]))]
    assert result["outlier_auroc"] == pytest.approx(np.mean(areas))


NEED_BOTH = {"auroc", "aupr", "oscr", "fpr95", "outlier_auroc"}
NEED_KNOWN = {"accuracy", "calibration_error", "known_rejected", "known_rejected_interval"}


@pytest.mark.parametrize(
    ("kinds", "missing"),
    [
        ([0, 1], NEED_BOTH | {"unknown_rejected"}),
        ([3, 4], NEED_BOTH | NEED_KNOWN),
        ([], set(MEASURES) - {"images", "known_images", "unknown_images", "outliers", "per_class"}),
    ],
)
def test_what_cannot_be_computed_is_none(kinds, missing):
    assert {key for key, value in measure(made.scored(kinds)).items() if value is None} == missing
