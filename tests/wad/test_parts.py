"""WAD's formulas against loops in float64."""

from math import cos, exp, log, pi

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from jaxossl.augment import glyphs
from jaxossl.methods import Batch, optimizers
from jaxossl.methods.shared.contrastive import simclr_stage, two_view_loss
from jaxossl.methods.wad import method as wad
from jaxossl.methods.wad import teacher
from jaxossl.methods.wad.anchors import search
from jaxossl.models.whitening import NoisyStandardise, Whiten


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def surprise(logits, label):
    return log(sum(map(exp, logits))) - logits[label]


def with_cosines(*cosines):
    """An image, and anchors at these cosines to it."""
    return np.float32([[1, 0]]), np.float32([[c, (1 - c * c) ** 0.5] for c in cosines])


@pytest.mark.parametrize(
    ("cosines", "labels", "guess", "weight"),
    [
        ((0.2, 0.9, 0.5), (0, 1, 2), 1, 0.4),
        ((0.9, 0.85, 0.5), (1, 1, 0), 1, 0.4),  # q is another class's, not the second anchor's
        ((0.0, -0.3, -0.5), (0, 1, 2), 0, 0.3),  # 1 − q/p would divide by zero
        ((-0.6, -0.2, -0.9), (0, 1, 2), 1, 0.4),
        ((0.7, 0.7, 0.1), (2, 1, 0), 1, 0.0),
        ((1.0, -1.0, -1.0), (0, 1, 1), 0, 2.0),
    ],
)
def test_pseudo_label_and_weight_in_worked_cases(cosines, labels, guess, weight):
    guesses, weights = wad.pseudo_labels(*with_cosines(*cosines), np.array(labels))
    assert guesses[0] == guess
    assert weights[0] == pytest.approx(weight, abs=1e-6)


@given(st.integers(0, 2**32), st.sampled_from([1, 256, 300]))
def test_search_over_tiles_matches_a_loop(seed, count):
    rng = np.random.default_rng(seed)
    pool, anchors = rng.normal(size=(count, 5)), rng.normal(size=(9, 5))
    labels = rng.permutation(np.arange(9) % 4)
    found = search(np.float32(pool), np.float32(anchors), labels)
    for row in {0, count // 2, count - 1}:
        best = [max(cosine(pool[row], a) for a in anchors[labels == k]) for k in range(4)]
        assert found.label[row] == np.argmax(best)
        np.testing.assert_allclose([found.q[row], found.p[row]], sorted(best)[-2:], atol=1e-6)


def test_student_loss_divides_by_the_batch_and_not_by_the_weights():
    rng = np.random.default_rng(0)
    x, u, w = rng.normal(size=(4, 3)), rng.normal(size=(5, 3)), 2 * rng.random(5)
    y, guesses = rng.integers(3, size=4), rng.integers(3, size=5)
    terms = jax.jit(wad.student_loss)(x, y, u, guesses, w)
    assert terms["supervised"] == pytest.approx(sum(map(surprise, x, y)) / 4, rel=1e-5)
    assert terms["distillation"] == pytest.approx(w @ list(map(surprise, u, guesses)) / 5, rel=1e-5)


def test_a_pool_of_23000_promotes_the_counts_of_the_polynomial_decay():
    left, moved = 23_000, []
    for after_round in range(1, 7):
        moved.append(wad.promotion_count(left, after_round, 0.1, 5))
        left -= moved[-1]
    assert moved == [1472, 775, 332, 81, 0, 0]
    assert wad.promotion_count(15, 1, 0.1, 5) == 0
    assert wad.promotion_count(400, 1, 0.29, 2) == 29  # floats give 28.999…


def test_promotion_ranks_by_the_teachers_label_and_keeps_sure_images_apart():
    logits = np.float32([[20, 0], [0, 40], [25, 0], [1, 0], [1, 0]])
    assert wad.best_fitted(logits, np.zeros(5, int), 4).tolist() == [2, 0, 3, 4]


@pytest.mark.parametrize("weighted", [False, True])
def test_two_view_loss_matches_a_loop(weighted):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(8, 5))
    pairs = np.maximum(np.eye(4), weighted * rng.random((4, 4)))
    expected = []
    for a in range(8):
        others = [b for b in range(8) if b != a]
        logits = [cosine(z[a], z[b]) / 0.5 for b in others]
        weights = [pairs[a % 4, b % 4] for b in others]
        expected.append(np.average([surprise(logits, n) for n in range(7)], weights=weights))
    actual = jax.jit(two_view_loss)(z[:4], z[4:], 0.5, pairs if weighted else None)
    assert actual == pytest.approx(np.mean(expected), rel=1e-5)


def test_bank_loss_leaves_an_images_own_entry_out_of_its_negatives():
    vectors = np.random.default_rng(0).normal(size=(9, 4))
    z, bank = np.split(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), [3])
    rows, negatives = np.array([0, 4, 2]), np.array([4, 1, 1, 5])
    expected = [
        surprise([own @ bank[n] / 0.07 for n in (row, *negatives[negatives != row])], 0)
        for own, row in zip(z, rows, strict=True)
    ]
    actual = jax.jit(teacher.bank_loss)(z, rows, bank, negatives, 0.07)
    assert actual == pytest.approx(np.mean(expected), rel=1e-5)


def test_bank_entries_move_half_way_to_their_images():
    simclr = simclr_stage(share=1, batch_size=2, view=None, optimizer=None)
    loss = teacher.with_memory_bank(simclr, 0.07).loss
    z, rows = np.float32([[0, 3], [0, 2], [0, -1], [0, 5]]), np.array([0, 2, 2, 0])

    def written(bank):
        batch = Batch({"first": z}, {"first": rows}, {}, {}, jax.random.key(0), 0, 0.0)
        return loss(lambda x: [{"projection": x}], batch, {"bank": bank})[1]["bank"]

    bank = np.float32([[1, 0], [-1, 0], [1, 0]])
    np.testing.assert_allclose(jax.jit(written)(bank), [[0.5**0.5] * 2, *bank[1:]], atol=1e-6)


def run_optimizer(optimizer, gradients):
    built = optimizer(jnp.int32(len(gradients)))

    def step(state, gradient):
        update, state = built.update(gradient, state, jnp.zeros(()))
        return state, update

    return np.asarray(jax.lax.scan(step, built.init(jnp.zeros(())), np.float32(gradients))[1])


def test_adam_restarts_with_each_round():
    gradients, expected = np.random.default_rng(0).normal(size=20), []
    for stretch in np.split(gradients, [3, 6, 10, 13, 16]):
        m = v = 0
        for t, g in enumerate(stretch, start=1):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            expected.append(-5e-4 * m / (1 - 0.9**t) / ((v / (1 - 0.999**t)) ** 0.5 + 1e-8))
    actual = run_optimizer(optimizers.restarting(optimizers.adam(5e-4), 6), gradients)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_the_teachers_rate_peaks_at_one_after_ten_epochs():
    rates = [0.1 + 0.09 * e if e <= 10 else (1 + cos(pi * (e - 10) / 700)) / 2 for e in range(700)]
    momentum = (1 - 0.9 ** np.arange(1, 701)) / 0.1
    actual = run_optimizer(teacher.paper_optimizer(700), np.ones(700))
    np.testing.assert_allclose(actual, -momentum * rates, atol=2e-5)


def test_whitening_is_contrast_normalisation_then_zca(monkeypatch):
    monkeypatch.setattr("jaxossl.models.whitening.FIT_ROWS", 16)
    images = np.random.default_rng(0).integers(256, size=(50, 3, 3, 3), dtype=np.uint8)
    images[0] = 77
    rows = np.zeros((50, 27))
    for number, image in enumerate(images[1:], start=1):
        centred = image.ravel() - image.mean()
        rows[number] = 55 * centred / np.linalg.norm(centred)
    root = scipy.linalg.sqrtm(np.cov(rows.T, bias=True) + 0.1 * np.eye(27))
    expected = (rows - rows.mean(axis=0)) @ np.linalg.inv(root)
    actual = jax.jit(Whiten(0.15).apply)({"constants": Whiten().fit(images)}, images / 255)
    np.testing.assert_allclose(actual.reshape(50, 27), expected, atol=2e-4)


@pytest.mark.parametrize("scaling", [Whiten(0.15), NoisyStandardise(0.15)])
def test_noise_is_added_after_scaling_and_only_in_training(scaling):
    images = np.random.default_rng(0).integers(30, size=(200, 4, 4, 1), dtype=np.uint8)
    variables, x = {"constants": scaling.fit(images)}, np.float32(images / 255)

    def noise(key):
        return scaling.apply(variables, x, True, rngs={"dropout": key}) - scaling.apply(
            variables, x
        )

    assert jax.jit(noise)(jax.random.key(0)).std() == pytest.approx(0.15, rel=0.05)


def test_stroke_width_spares_thin_strokes_on_light_and_dark_paper():
    line = np.zeros((200, 9, 9, 1), np.float32)
    line[:, :, 4] = 1
    view = jax.jit(lambda x: glyphs.stroke_width(jax.random.key(0), x, mirror=False))
    ink = np.asarray(view(line))
    np.testing.assert_allclose(1 - view(1 - line), ink, atol=1e-6)
    widths = ink.sum(axis=(1, 2, 3)) / 9
    assert 0.4 <= widths.min() < 0.5 and 2.8 < widths.max() <= 3


def test_bend_moves_pixels_smoothly_by_the_stated_amount():
    ramp = np.broadcast_to(np.arange(20, dtype=np.float32)[:, None], (400, 20, 20, 1))
    bent = jax.jit(lambda x: glyphs.bend(jax.random.key(0), x, mirror=False))(ramp)
    moves = np.asarray(bent - ramp)[:, :, 5:15]
    assert moves.std() == pytest.approx(0.05 * 20, rel=0.1)
    assert np.diff(moves, axis=1).std() < 0.25 * moves.std()
