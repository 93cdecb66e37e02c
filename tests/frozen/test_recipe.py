import functools

import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from jaxossl import storage
from jaxossl.calibration.near_copies import unlike_labels
from jaxossl.errors import InputError
from jaxossl.frozen import FrozenSettings, fit_frozen
from jaxossl.frozen.classifier import regress
from jaxossl.vectors import unit

WIDTH = 24


def blobs(classes, noise=0.8, seed=0):
    """Features round one fixed centre a class."""
    centres = np.random.default_rng(99).normal(size=(300, WIDTH))
    spread = np.random.default_rng(seed).normal(size=(len(classes), WIDTH))
    return (centres[classes] + noise * spread).astype("f4")


LABELS, POOL, TEST = np.arange(60) % 4, np.arange(480) % 6, np.arange(900) % 6


@functools.cache
def fitted(noise=0.8):
    return fit_frozen(blobs(LABELS, noise), LABELS, blobs(POOL, noise, 1))


@pytest.mark.parametrize("noise", [0.01, 0.8], ids=["tight clusters are no copies", "loose"])
def test_it_classifies_detects_and_counts(noise):
    fit = fitted(noise)
    logits, scores = fit.apply(blobs(TEST, noise, 2))
    known = TEST < 4
    assert (logits.argmax(1) == TEST)[known].mean() > 0.97
    assert roc_auc_score(~known, scores) > 0.98
    assert fit.cutoff.kept_low < (scores <= fit.cutoff.threshold)[known].mean()
    assert fit.share.low < 1 / 3 < fit.share.high < 0.85
    assert fit.share.estimate == pytest.approx(1 / 3, abs=0.06) and fit.notes == ()


def test_over_seeds_the_cutoff_and_the_confidence_hold_and_the_pool_helps():
    runs = []
    for seed in range(0, 36, 3):
        labeled, test = blobs(LABELS, 1.7, seed), blobs(TEST % 4, 1.7, seed + 1)
        fit = fit_frozen(labeled, LABELS, blobs(POOL, 1.7, seed + 2), seed=seed)
        logits, scores = fit.apply(test)
        runs.append(
            [
                (scores <= fit.cutoff.threshold).mean(),
                (logits.argmax(1) == TEST % 4).mean(),
                fit.held_out_accuracy,
                scipy.special.softmax(logits, axis=1).max(1).mean(),
                LogisticRegression(C=100).fit(unit(labeled), LABELS).score(unit(test), TEST % 4),
            ]
        )
    kept, accuracy, held_out_accuracy, confidence, regression = np.mean(runs, axis=0)
    assert kept == pytest.approx(0.95, abs=0.025)
    assert held_out_accuracy == pytest.approx(accuracy, abs=0.04)
    assert confidence == pytest.approx(accuracy, abs=0.05)
    assert accuracy > regression


def test_held_out_accuracy_is_chance_on_noise_even_with_every_label_given_twice():
    noise = np.random.default_rng(0).normal(size=(160, 100)).astype("f4")
    fit = fit_frozen(np.tile(noise[:60], (2, 1)), np.tile(LABELS, 2), noise[60:])
    assert max(fit.held_out_accuracy, fit.labels_only_accuracy) < 0.45
    np.testing.assert_array_equal(fit.labeled_logits[:60], fit.labeled_logits[60:])


def test_cross_fitted_rows_keep_the_callers_order():
    labels = LABELS.copy()
    labels[7] = 0
    fit = fit_frozen(blobs(LABELS, 0.3), labels, blobs(POOL, 0.3, 1))
    np.testing.assert_array_equal(fit.labeled_logits.argmax(1), LABELS)


@pytest.mark.parametrize("pool_size", [0, len(POOL)])
def test_stored_and_exported_it_equals_numpy_on_pool_and_new_images(tmp_path, pool_size):
    pool = blobs(POOL, seed=1)[:pool_size]
    fit = fit_frozen(blobs(LABELS), LABELS, pool, np.arange(pool_size) == 5)
    storage.save((fit.head, fit.head_params, fit.detector), tmp_path / "model")
    head, params, detector = storage.load(tmp_path / "model")

    def predict(detector, features):
        outputs = {"features": features}
        outputs["logits"] = head.apply({"params": params}, outputs, False)
        return outputs["logits"], detector(None, None, outputs)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"batch, {WIDTH}"), "f4")
    exported = jax.export.export(jax.jit(functools.partial(predict, detector)))(shape)
    features = np.concatenate([pool[:50], blobs(TEST[:50], seed=2)])
    rounded = features * np.random.default_rng(0).normal(3, 3e-6, features.shape).astype("f4")
    for actual in (exported.call(rounded), jax.jit(predict)(detector, rounded)):
        for column, expected in zip(actual, fit.apply(features), strict=True):
            np.testing.assert_allclose(column, expected, atol=1e-3)


def test_an_anchor_votes_as_a_regression_fitted_without_it():
    signs = fitted().detector.signs
    features = unit(blobs(POOL, seed=1)[:1])
    points = signs.anchors.astype("f8")
    gram = np.exp(2 * (points @ points.T - 1))
    ridged = gram + np.eye(len(gram))
    own = (points @ signs.space(features)[0]).argmax()
    rest = np.arange(len(gram)) != own
    votes = np.linalg.solve(ridged[rest][:, rest], (ridged @ signs.votes)[rest])
    assert -signs(features)[0, 1] == pytest.approx(gram[own, rest] @ votes, abs=1e-3)


def test_a_clean_pool_still_detects_as_well_as_the_nearest_label():
    labeled, test = blobs(LABELS, 1.2), blobs(TEST, 1.2, 2)
    fit = fit_frozen(labeled, LABELS, blobs(POOL % 4, 1.2, 1))
    nearest = -(unit(test) @ unit(labeled).T).max(1)
    assert roc_auc_score(TEST >= 4, fit.apply(test)[1]) >= roc_auc_score(TEST >= 4, nearest)
    assert fit.share.low == 0


def test_a_pool_of_only_unknown_images_does_no_harm_and_is_reported():
    fit = fit_frozen(blobs(LABELS), LABELS, blobs(4 + POOL % 2, seed=1))
    logits, scores = fit.apply(blobs(TEST, seed=2))
    assert (logits.argmax(1) == TEST)[TEST < 4].mean() > 0.97
    assert roc_auc_score(TEST >= 4, scores) > 0.98
    assert "whole pool looks unlike" in fit.notes[-1]


def test_answers_of_unknown_expose_a_class_that_hides_beside_a_known_one():
    def draw(classes, seed):  # class 4 is class 0, a little shifted
        return blobs(classes % 4, 0.6, seed) + 0.5 * (classes == 4)[:, None] * blobs([9], 0)

    classes, test = np.array([4] * 15 + [0, 1, 2, 3] * 80), TEST % 5
    aurocs = []
    for declared in (np.zeros(len(classes), bool), np.arange(len(classes)) < 10):
        fit = fit_frozen(draw(LABELS, 0), LABELS, draw(classes, 1), declared)
        aurocs.append(roc_auc_score(test == 4, fit.apply(draw(test, 2))[1]))
    assert 1 - aurocs[1] < (1 - aurocs[0]) / 2
    assert (fit.apply(draw(classes, 1)[:10])[1] > fit.cutoff.threshold).all()


def test_copies_in_the_pool_change_little_and_are_reported():
    labeled, pool = blobs(LABELS), blobs(POOL, seed=1)
    copies = np.concatenate([labeled, pool] * 3)
    copies += 0.01 * np.random.default_rng(0).normal(size=copies.shape).astype("f4")
    fit = fit_frozen(labeled, LABELS, copies)
    assert fit.share.estimate == pytest.approx(fitted().share.estimate, abs=0.08)
    assert "nearly copies" in fit.notes[0]
    assert list(unlike_labels(unit(copies), unit(labeled), LABELS)) == list(range(60, 540))


@pytest.mark.parametrize("each", [1, 2, 12])
@pytest.mark.parametrize(
    "pool",
    [
        np.zeros((0, WIDTH)),
        blobs([5]),
        np.ones((50, WIDTH)),
        np.zeros((50, WIDTH)),
        blobs(POOL % 3, 0.3, 1),
    ],
    ids=["empty", "one image", "identical", "zeros", "plain"],
)
def test_two_classes_learn_from_any_pool_and_few_labels(pool, each):
    labels, test = np.arange(2 * each) % 2, TEST % 2
    fit = fit_frozen(blobs(labels, 0.3), labels, pool)
    logits, scores = fit.apply(blobs(test, 0.3, 2))
    assert (logits.argmax(1) == test).all()
    assert (scores <= fit.cutoff.threshold).mean() > 0.7
    assert (fit.held_out_accuracy is None) == (each == 1)
    assert bool(fit.notes) == (each == 1 or len(pool) <= 50)


def test_200_classes_and_thousands_of_labels():
    labels, pool = np.arange(2400) % 200, np.arange(1200) % 300
    fit = fit_frozen(
        blobs(labels, 0.4), labels, blobs(pool, 0.4, 1), settings=FrozenSettings(anchors=900)
    )
    assert fit.held_out_accuracy > 0.98
    assert roc_auc_score(pool >= 200, fit.apply(blobs(pool, 0.4, 1))[1]) > 0.97
    assert len(fit.detector.signs.anchors) <= 900 and len(fit.detector.signs.labeled) <= 2000


@settings(max_examples=40)
@given(
    counts=st.lists(st.integers(1, 4), min_size=2, max_size=4),
    pool=st.sampled_from([0, 1, 2, 45]),
    width=st.sampled_from([1, 2, 9]),
    levels=st.sampled_from([1, 2, 1000]),
)
@pytest.mark.filterwarnings("error")
def test_any_small_input_gives_finite_and_repeatable_results(counts, pool, width, levels):
    labels = np.repeat(np.arange(len(counts)), counts)
    x = np.random.default_rng(0).integers(levels, size=(len(labels) + pool, width)).astype("f4")
    fits = [fit_frozen(x[pool:], labels, x[:pool], np.arange(pool) == 1) for _ in range(2)]
    for values in (*fits[0].apply(x), fits[0].labeled_scores, fits[0].cutoff.threshold):
        assert np.isfinite(values).all()
    np.testing.assert_array_equal(fits[0].apply(x)[1], fits[1].apply(x)[1])


@pytest.mark.parametrize("classes", [2, 3])
def test_the_regression_is_at_the_multinomial_optimum(classes):
    labels = np.arange(30) % classes
    x = unit(blobs(labels, 3))
    kernel, bias = regress(x, labels, 5)
    residual = scipy.special.softmax(x @ kernel + bias, axis=1) - np.eye(classes)[labels]
    strength = 5 * 0.6 / x.var(0).sum()
    np.testing.assert_allclose(kernel, -strength * x.T @ residual, atol=0.03)


@pytest.mark.parametrize(
    ("labels", "width", "message"),
    [([0, 0], WIDTH, "at least two"), ([0, 2], WIDTH, "without gaps"), ([0, 1], 3, "same model")],
)
def test_bad_input_is_refused(labels, width, message):
    with pytest.raises(InputError, match=message):
        fit_frozen(blobs(labels), labels, np.ones((4, width)))


def test_bad_settings_are_refused():
    with pytest.raises(InputError, match="anchors is 50000"):
        FrozenSettings(anchors=50_000)
