import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from jaxossl.calibration.share import Share
from jaxossl.scores import calibrated_cutoff, estimate_share


@pytest.mark.parametrize(("count", "expected"), [(9, 0.9), (19, 0.95), (60, 0.95)])
def test_the_cutoff_keeps_its_rate_and_its_interval_covers(count, expected):
    # Uniform scores: the threshold is itself the share kept.
    cutoffs = [calibrated_cutoff(x) for x in np.random.default_rng(0).random((1500, count))]
    assert np.mean([c.threshold for c in cutoffs]) == pytest.approx(expected, abs=0.006)
    covered = np.mean([c.kept_low <= c.threshold <= c.kept_high for c in cutoffs])
    assert covered == pytest.approx(0.95, abs=0.02)


def test_the_cutoffs_interval_is_the_order_statistics_beta():
    cutoff = calibrated_cutoff(np.arange(1.0, 40))
    assert cutoff.threshold == pytest.approx(38)
    assert (cutoff.kept_low, cutoff.kept_high) == pytest.approx(
        scipy.stats.beta(38, 2).interval(0.95)
    )


@pytest.mark.parametrize(
    ("classes", "labels", "share", "tail", "step"),
    [
        (6, 10, 0.4, 1, 1e-9),
        (6, 10, 0, 1, 1e-9),
        (20, 1, 0.3, 1, 1e-9),
        (6, 10, 0.3, 0.4, 1e-9),
        (6, 10, 0.4, 1, 3),
    ],
    ids=["plain", "clean", "one label a class", "long tail", "ties"],
)
def test_the_share_is_near_the_truth_and_its_interval_covers(classes, labels, share, tail, step):
    rng, found = np.random.default_rng(0), []
    mix = tail ** np.arange(classes) / np.sum(tail ** np.arange(classes))
    for _ in range(40):
        level = rng.normal(size=classes)
        known, pool = np.repeat(np.arange(classes), labels), rng.choice(classes, 1000, p=mix)
        known_scores = level[known] + rng.normal(size=len(known))
        pool_scores = level[pool] + rng.normal(size=1000) + 12 * (np.arange(1000) < 1000 * share)
        found.append(estimate_share(known_scores // step, known, pool_scores // step, pool))
    assert np.mean([s.estimate for s in found]) == pytest.approx(share, abs=0.08)
    assert np.mean([s.low <= share <= s.high for s in found]) >= 0.9
    assert np.mean([s.high - s.low for s in found]) < 0.6


scored = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), max_size=8)


@given(scored, scored)
def test_the_share_is_ordered_and_repeatable_on_any_tiny_input(known, pool):
    columns = [*np.reshape(known, (-1, 2)).T, *np.reshape(pool, (-1, 2)).T]
    share = estimate_share(*columns)
    assert 0 <= share.low <= share.estimate <= share.high <= 1
    assert share == estimate_share(*columns)
    assert (known and pool) or share == Share(0, 0, 1)
