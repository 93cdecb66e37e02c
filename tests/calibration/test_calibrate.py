"""On made-up scores, whose true rates follow from the normal distribution."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import norm

from jaxossl import storage
from jaxossl.calibration.calibrate import calibrate
from jaxossl.calibration.cutoff import Cutoff
from jaxossl.calibration.evidence import Evidence

CLASSES = 4


def images(rng, count, share=0.0, separation=3.0):
    """Scores, logits and the truth. A known image's label is right with chance sigmoid(margin)."""
    unknown, margins = rng.random(count) < share, rng.exponential(6, count)
    guesses = rng.integers(CLASSES, size=count)
    truth = np.where(rng.random(count) < expit(margins), guesses, (guesses + 1) % CLASSES)
    logits = np.eye(CLASSES)[guesses] * margins[:, None]
    return rng.normal(size=count) + separation * unknown, logits, np.where(unknown, -1, truth)


def evidence(seed, labels=30, pool=600, share=0.4, separation=3.0):
    rng = np.random.default_rng(seed)
    scores, logits, classes = images(rng, labels)
    pool_scores, pool_logits, _ = images(rng, pool, share, separation)
    return Evidence(
        held_out=scores,
        held_out_classes=classes,
        held_out_logits=logits,
        pool=pool_scores,
        pool_logits=pool_logits,
        trained=rng.normal(-3, size=30),
    )


@pytest.mark.parametrize(
    ("labels", "pool", "share"),
    [(30, 600, 0.4), (30, 600, 0), (30, 600, 0.9), (8, 600, 0.4), (20, 60, 0.3), (3000, 600, 0.4)],
)
def test_the_cutoff_the_share_and_their_intervals_hold(labels, pool, share):
    found = [calibrate(evidence(seed, labels, pool, share)) for seed in range(20)]
    cutoffs, shares = [x.calibration.cutoff(0.95) for x in found], [x.share for x in found]
    thresholds = np.array([cutoff.threshold for cutoff in cutoffs])
    assert 0.92 < norm.cdf(thresholds).mean() < 0.99
    assert norm.sf(thresholds, 3).mean() > (0.8 if labels > 8 else 0.7) * norm.sf(1.645, 3)
    assert np.mean([c.kept_low <= norm.cdf(c.threshold) <= c.kept_high for c in cutoffs]) >= 0.85
    assert np.mean([abs(x.estimate - share) for x in shares]) < (0.1 if pool > 100 else 0.15)
    assert np.mean([x.low <= share <= x.high for x in shares]) >= 0.85


@pytest.mark.parametrize("labels", [6, 40])
def test_without_a_pool_the_labels_alone_keep_the_rate(labels):
    found = [calibrate(evidence(seed, labels, pool=0)) for seed in range(100)]
    kept = [norm.cdf(x.calibration.cutoff(0.95).threshold) for x in found]
    assert np.mean(kept) == pytest.approx(0.95, abs=0.035 if labels < 19 else 0.01)
    assert found[0].share is None


@pytest.mark.parametrize("share", [0, 0.25, 0.65])
def test_without_held_out_labels_a_gap_in_the_pool_decides(share):
    found = calibrate(evidence(0, labels=0, pool=3000, share=share, separation=6))
    threshold = found.calibration.cutoff(0.95).threshold
    assert norm.cdf(threshold) > 0.89 and norm.sf(threshold, 6) > 0.9
    assert found.share is None and found.accuracy is None


@pytest.mark.parametrize("keep", [0.5, 0.8, 0.9, 0.99])
def test_other_operating_points_keep_their_share(keep):
    found = [calibrate(evidence(seed, labels=100)).calibration for seed in range(8)]
    kept = np.mean([norm.cdf(x.cutoff(keep).threshold) for x in found])
    assert kept == pytest.approx(keep, abs=0.008 + 0.08 * (1 - keep))


def test_p_correct_is_the_chance_of_a_known_class_and_the_right_label():
    calibration = calibrate(evidence(0, labels=400, pool=3000)).calibration
    scores, logits, truth = images(np.random.default_rng(1), 40_000, 0.4)
    chance, right = calibration.p_correct(logits, scores), logits.argmax(1) == truth
    for low, high in [(0, 0.2), (0.2, 0.6), (0.6, 0.9), (0.9, 0.98), (0.98, 1)]:
        inside = (low <= chance) & (chance < high)
        assert inside.mean() > 0.02
        assert right[inside].mean() == pytest.approx(chance[inside].mean(), abs=0.1)
    assert right[chance >= 0.98].mean() > 0.98


def test_a_clean_pool_does_not_promise_that_no_new_image_is_unknown():
    calibration = calibrate(evidence(0, labels=400, share=0)).calibration
    sure_of_class = np.array([[30.0, 0, 0, 0]] * 2)
    familiar, odd = calibration.p_correct(sure_of_class, np.array([-2.5, 3.0]))
    assert familiar > 0.98 and odd < 0.2


def test_stored_and_jitted_it_gives_the_same():
    calibration = calibrate(evidence(0)).calibration
    scores, logits, _ = (x.astype("f4") for x in images(np.random.default_rng(1), 50, 0.4))
    stored, blank = storage.unpack(storage.pack(calibration)), np.arange(50) == 3
    found = jax.jit(stored.p_correct)(logits, scores, blank)
    np.testing.assert_allclose(found, calibration.p_correct(logits, scores) * ~blank, atol=1e-5)
    assert stored.cutoff(0.99) == calibration.cutoff(0.99)


def test_hard_labels_from_the_pool_are_left_out_and_random_ones_are_not():
    fair, rng = evidence(0, labels=40), np.random.default_rng(1)
    scores, logits, classes = images(rng, 60)

    def with_more(scores, logits, classes):
        return replace(
            fair,
            held_out=np.r_[fair.held_out, scores],
            held_out_logits=np.r_[fair.held_out_logits, logits],
            held_out_classes=np.r_[fair.held_out_classes, classes],
            held_out_in_pool=np.arange(100) >= 40,
        )

    asked = calibrate(with_more(scores + 1.5, logits / 10, rng.integers(CLASSES, size=60)))
    assert asked.count == 40 and asked.accuracy == pytest.approx(calibrate(fair).accuracy, abs=0.05)
    assert calibrate(with_more(scores - 0.3, logits * 1.3, classes)).count == 100


def test_a_methods_own_cutoff_stays_between_the_others():
    calibration = calibrate(evidence(0)).calibration.through(Cutoff(0.3, "mine"))
    thresholds = [calibration.cutoff(keep).threshold for keep in (0.5, 0.9, 0.95, 0.99)]
    assert thresholds == sorted(thresholds) and thresholds[2] == 0.3


scores = st.lists(st.sampled_from([0, 1e-9, 1, 7, -1e6, np.nan, np.inf]), max_size=40)


@given(scores, scores)
@pytest.mark.filterwarnings("error")
def test_any_scores_give_ordered_finite_curves(held_out, pool):
    made = evidence(0, len(held_out), len(pool))
    found = calibrate(replace(made, held_out=np.array(held_out), pool=np.array(pool))).calibration
    assert all(np.isfinite(curve).all() for curve in (found.cutoffs, found.known, found.right))
    assert (np.diff(found.cutoffs[1]) >= -1e-6).all() and (np.diff(found.known[1]) <= 1e-9).all()
    assert 0 <= found.cutoff(0.95).kept_low <= found.cutoff(0.95).kept_high <= 1
