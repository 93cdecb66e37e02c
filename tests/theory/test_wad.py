import itertools
import math

import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxossl import theory
from tests.theory import oracles

H = 2 * math.sqrt(2)


def training_set(seed, scale=2.0, noise=0.3):
    rng = np.random.default_rng(seed)
    true = np.r_[0, rng.integers(-2, 3, 11)]
    pseudo = np.where((true < 0) | (rng.random(12) < noise), rng.integers(0, 3, 12), true)
    return theory.TrainingSet(scale * rng.normal(size=(12, 3)), pseudo, 2 * rng.random(12), true)


def loss(logits, label):
    return np.linalg.norm(scipy.special.softmax(logits) - np.eye(len(logits))[label])


@jax.jit
def all_bounds(data, held_out):
    return [
        theory.risk_bound(data, held_out),
        theory.ssl_error_split(data),
        theory.invasion_bound(data),
        theory.invasion_bound(data, printed=True),
        theory.ssl_error_bound(data),
    ]


@jax.jit(static_argnames="printed")
def eq17(data, cosines, printed):
    return theory.eq17_terms(data, cosines, 7.0, 0.2, printed=printed)


def test_errors_and_bounds_match_plain_loops():
    data, cosines = training_set(3), np.linspace(-1, 1, 12)
    seen = [row for row in zip(*data, strict=True) if row[3] >= 0]
    unknown = [row for row in zip(*data, strict=True) if row[3] < 0]
    r = np.mean([w * loss(f, y) for f, _, w, y in seen])
    a = sum(w * loss(f, guess) for f, guess, w, _ in seen) / 12
    v = sum(w * loss(f, guess) for f, guess, w, _ in unknown) / 12
    wrong = sum(w for _, guess, w, y in seen if guess != y)
    invading = sum(w for _, _, w, _ in unknown)
    ssl = abs(r - a - v)
    assert wrong > 0
    assert invading > 0

    assert_allclose(jax.jit(theory.error_decomposition)(data), [r, a + v, v, abs(r - a), ssl])
    expected = [
        [0.3, abs(0.3 - r) + a + v + ssl, 1],
        [ssl, abs(r - a) + v, 1],
        [v, invading * H / 24, 1],
        [v, invading * H / 12, 1],
        [ssl, (r * len(unknown) + math.sqrt(2) * (wrong + invading)) / 12, 1],
    ]
    assert_allclose(all_bounds(data, np.array([0.2, 0.4])), expected)

    xi, count = cosines[data.true_labels >= 0], len(seen)
    anchor = np.sqrt(4 - 4 * xi).mean() * (7 + 0.2 * H * 3)
    printed = [anchor, invading * H / 12, H * math.sqrt(2 * math.log(20) / count)]
    anchor = np.sqrt(2 - 2 * xi).mean() * (14 + 0.2 * H * 3)
    derived = [anchor, invading * H / 24, H * math.sqrt(math.log(40) / (2 * count))]
    assert_allclose([eq17(data, cosines, True), eq17(data, cosines, False)], [printed, derived])


@settings(max_examples=200)
@given(st.integers(0, 2**32), st.sampled_from([0, 1, 50]), st.sampled_from([0, 0.3, 1]))
def test_no_error_bound_is_violated(seed, scale, noise):
    held_out = H * np.random.default_rng(seed).random(2)
    for bound in all_bounds(training_set(seed, scale, noise), held_out):
        assert bound.valid
        oracles.assert_holds(bound)


@pytest.mark.parametrize(
    "fault",
    [
        {"weights": -np.ones(12)},
        {"true_labels": np.full(12, -1)},
        {"pseudo_labels": np.full(12, 3)},
    ],
)
def test_a_malformed_training_set_is_flagged(fault):
    assert not any(b.valid for b in all_bounds(training_set(0)._replace(**fault), np.ones(2)))


def test_eq17_fails_with_a_perfect_teacher_and_the_corrected_bound_is_exact_there():
    is_seen = np.arange(50_000) < 10_000
    p = 0.5 / math.sqrt(2)  # gives a loss of 0.5
    logits = np.tile(np.log([1 - p, p]), (50_000, 1))
    data = theory.TrainingSet(logits, np.zeros(50_000, int), 1.0 * is_seen, is_seen - 1)
    assert_allclose(np.sum(eq17(data, np.ones(50_000), True)), 0.069, atol=5e-4)
    assert_allclose(jax.jit(theory.ssl_error_bound)(data), [0.4, 0.4, True])


def test_anchor_distance_is_the_distance_and_has_a_gradient_at_the_anchor():
    a, b = np.array([0.6, 0.8, 0.0]), np.array([0.0, 0.6, -0.8])
    distance = jax.jit(jax.value_and_grad(theory.anchor_distance))
    assert_allclose(distance(a @ b)[0], np.linalg.norm(a - b))
    assert distance(np.float64(1 + 1e-12)) == (0, 0)


@jax.jit
def anchor_bound(weights, x, anchors, labels, constant):
    return theory.anchor_loss_bound(oracles.network(weights)[0], x, anchors, labels, constant)


@given(st.integers(0, 2**32))
def test_the_loss_at_an_anchor_bounds_the_loss_near_it(seed):
    rng = np.random.default_rng(seed)
    weights, x = oracles.random_weights(rng), rng.normal(size=oracles.SHAPE)
    anchor, logits = x + 0.1 * rng.normal(size=x.shape), oracles.network(weights, np)[0]
    constant = theory.loss_lipschitz(math.prod(np.linalg.norm(w, 2) for w in weights))
    limit = loss(logits(anchor), 1) + constant * np.linalg.norm(x - anchor)
    bound = anchor_bound(weights, x, anchor, 1, constant)
    assert_allclose(bound, [loss(logits(x), 1), limit, True], atol=1e-12)
    oracles.assert_holds(bound)
    assert not anchor_bound(weights, x, anchor, 1, 0 * constant).valid


def test_a_constant_encoder_has_no_information_though_eq1_claims_some():
    losses = jax.jit(theory.contrastive_loss)(np.ones((3, 1)), np.ones((3, 8, 1)))
    assert_allclose(theory.information_bound(losses, 8), [math.log(8), 0, True], atol=1e-12)
    assert_allclose(theory.information_bound(losses, 8, printed=True).bound, math.log(8) / 8)
    assert not theory.information_bound(-losses, 8).valid


contrastive_loss = jax.jit(theory.contrastive_loss)


@given(st.integers(0, 2**32), st.sampled_from([0.1, 0.5, 2.0]))
def test_the_expected_loss_never_claims_more_than_the_mutual_information(seed, temperature):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi, 3)
    z = np.c_[np.cos(angles), np.sin(angles)]
    joint = np.exp(z @ z.T / temperature)  # a table that these embeddings fit well
    joint /= joint.sum()
    marginal = joint.sum(axis=0)
    information = np.sum(joint * np.log(joint / np.outer(marginal, marginal)))

    draws = np.array(list(itertools.product(range(3), repeat=4)))  # anchor, positive, 2 negatives
    chance = joint[draws[:, 0], draws[:, 1]] * marginal[draws[:, 2:]].prod(axis=1)
    losses = np.asarray(contrastive_loss(z[draws[:, 0]], z[draws[:, 1:]], temperature))
    scores = np.exp(z[draws[5, 1:]] @ z[draws[5, 0]] / temperature)
    assert_allclose(losses[5], -np.log(scores[0] / scores.sum()))
    assert theory.information_bound(chance @ losses, 3).bound <= information + 1e-12


def test_the_best_guess_at_the_positive_is_bayes_rule():
    joint = np.array([[0.3, 0.1, 0.05], [0.05, 0.2, 0.3]])
    marginal, candidates = joint.sum(axis=0), np.array([0, 2, 2, 1])
    likelihoods = np.array(
        [joint[1, c] * marginal[np.delete(candidates, j)].prod() for j, c in enumerate(candidates)]
    )
    pmi = np.asarray(theory.pointwise_information(joint))
    assert_allclose(pmi[1, 2], np.log(0.3 / (0.55 * 0.35)))
    assert_allclose(theory.positive_posterior(pmi[1, candidates]), likelihoods / likelihoods.sum())
