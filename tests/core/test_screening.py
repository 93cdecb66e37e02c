"""Sieve's filter on made-up features, where the truth is known."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from jaxossl.methods.sieve.detector import SieveSigns
from jaxossl.methods.sieve.screening import screen

KNOWN, WIDTH = 4, 24
CENTRES = 5 * np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, 8)))[0].T


def outputs(classes, rng, shift=0.0):
    features = CENTRES[classes] + 0.6 * rng.normal(size=(len(classes), WIDTH)) + shift
    logits = 0.3 * features @ CENTRES[:KNOWN].T
    return {"features": features, "logits": logits, "unknown": np.zeros((len(classes), 1))}


def screened(pool_classes, held_out=20, seed=0, shift=0.0):
    rng = np.random.default_rng(seed)
    labels, pool_classes = np.arange(KNOWN).repeat(20), rng.permutation(pool_classes)
    pool = outputs(pool_classes, rng, shift)
    hidden = outputs(np.arange(KNOWN).repeat(held_out), rng)
    return screen(outputs(labels, rng), labels, hidden, pool), pool, pool_classes


def pool_of(share, size=1000):
    unknown = round(share * size)
    return np.r_[np.arange(size - unknown) % KNOWN, KNOWN + np.arange(unknown) % 2]


def test_the_scores_match_their_definitions():
    rng = np.random.default_rng(0)
    labels = np.arange(KNOWN).repeat(30)
    labeled, pool = outputs(labels, rng), outputs(pool_of(0.3, 200), rng)
    v, others = (
        x["features"] / np.linalg.norm(x["features"], axis=1)[:, None] for x in (labeled, pool)
    )
    means = np.array([v[labels == k].mean(0) for k in range(KNOWN)])
    within = np.cov((v - means[labels]).T, bias=True)
    within += (0.01 + 0.2 * WIDTH / 120) * np.trace(within) / WIDTH * np.eye(WIDTH)
    total = np.cov(others.T, bias=True)
    total += 0.01 * np.trace(total) / WIDTH * np.eye(WIDTH)
    residuals = others - means[pool["logits"].argmax(1)]
    expected = [
        [
            np.log(min((x - mean) @ np.linalg.solve(within, x - mean) for mean in means)),
            residual @ np.linalg.solve(total, residuals.mean(0)),
            -np.log(np.exp(logits).sum()),
        ]
        for x, residual, logits in zip(others, residuals, pool["logits"], strict=True)
    ]
    np.testing.assert_allclose(
        SieveSigns.fit(labeled, labels, pool)(pool)[:, :3], expected, atol=1e-3
    )


@pytest.mark.parametrize("held_out", [3, 20])  # 12 in all is what 10 labels a class would leave
@pytest.mark.parametrize("share", [0.0, 0.3, 0.8])
def test_the_share_is_found(share, held_out):
    estimates = [screened(pool_of(share), held_out, seed)[0].p_unknown.mean() for seed in range(3)]
    np.testing.assert_allclose(estimates, share, atol=0.08 if held_out == 20 else 0.12)


@pytest.mark.parametrize("share", [0.0, 0.3])
def test_the_detector_catches_classes_that_the_pool_never_held(share):
    screening, pool, _ = screened(pool_of(share))
    classes = np.r_[np.arange(200) % KNOWN, np.full(100, 7)]
    score = screening.detector(pool).score(outputs(classes, np.random.default_rng(9)))
    assert roc_auc_score(classes >= KNOWN, score) > 0.97


def test_a_common_class_of_a_long_tailed_pool_is_not_called_unknown():
    screening, _, classes = screened(np.repeat([0, 1, 2, 3, 4], [800, 120, 60, 20, 200]))
    assert screening.p_unknown[classes == 0].mean() < 0.05
    assert screening.p_unknown[classes == 4].mean() > 0.85


def test_a_pool_from_another_source_is_all_unknown():
    screening, _, _ = screened(pool_of(0.0), shift=CENTRES[7])
    assert screening.p_unknown.mean() > 0.95


def test_without_held_out_images_the_gap_decides():
    screening, _, classes = screened(pool_of(0.3), held_out=0)
    assert np.mean((screening.p_unknown > 0.5) == (classes >= KNOWN)) > 0.97
