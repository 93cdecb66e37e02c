import dataclasses
import math

import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

from jaxossl.evaluation.metrics import MEASURES, auroc, binomial_interval, fpr95, measure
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


@pytest.mark.parametrize(
    ("kinds", "missing"),
    [
        ([0, 1], {"auroc", "fpr95", "unknown_rejected"}),
        ([3, 4], {"accuracy", "auroc", "fpr95", "known_rejected", "known_rejected_interval"}),
        ([], set(MEASURES) - {"images", "known_images", "unknown_images", "per_class"}),
    ],
)
def test_what_cannot_be_computed_is_none(kinds, missing):
    assert {key for key, value in measure(made.scored(kinds)).items() if value is None} == missing
