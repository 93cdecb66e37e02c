import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxossl import theory
from jaxossl.errors import InputError
from tests.theory import oracles
from tests.theory.oracles import assert_holds, sigmoid_logits


@jax.jit
def all_bounds(weights, x, deltas):
    logits, features = oracles.network(weights)
    view, head_beta = x + deltas[0], theory.feature_beta(weights[1])
    beta = head_beta * jnp.linalg.norm(weights[0], 2)
    return {
        "lemma": theory.lemma1(logits, x),
        "tight": theory.lemma1(logits, x, tight=True),
        "theorem": theory.theorem1(logits, x, deltas),
        "certified": theory.theorem1(logits, x, deltas, beta, certify=True),
        "guessed": theory.theorem1(logits, x, deltas, beta / 8),
        "proposition": theory.proposition1(logits, features, x, view, head_beta),
        "slope": theory.proposition1(logits, features, x, view),
        "change": theory.confidence_change(logits, features, x, view, head_beta),
        "change by slope": theory.confidence_change(logits, features, x, view),
    }, theory.perturbation_variance(logits, x, deltas)


def draw(seed, scale=1.0, radius=0.05):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(16, *oracles.SHAPE))
    return oracles.random_weights(rng, 4, scale), x, radius * rng.normal(size=(3, *x.shape))


def test_values_bounds_and_flags_match_plain_loops():
    weights, images, deltas = draw(0, radius=0.15)
    found, variances = jax.tree.map(np.asarray, all_bounds(weights, images, deltas))
    logits, features = oracles.network(weights, np)
    head_beta = oracles.widest_pair(weights[1].T)
    global_beta = head_beta * np.linalg.norm(weights[0], 2)

    for i, x in enumerate(images):
        row = {name: [part[i] for part in bound] for name, bound in found.items()}
        m, s, y = oracles.margin(logits(x)), oracles.confidence(logits(x)), logits(x).argmax()
        beta = oracles.widest_pair(oracles.finite_differences(logits, x))
        slope = oracles.finite_differences(lambda x: oracles.confidence(logits(x)), x)
        assert_allclose(row["lemma"], [np.linalg.norm(slope), 3 * beta * np.exp(-m), 1], rtol=1e-6)
        assert_allclose(row["tight"][1], beta * s * (1 - s), rtol=1e-6)

        paths = [[logits(x + t * d) for t in np.linspace(0, 1, 5)] for d in deltas[:, i]]
        kept = all(f.argmax() == y for path in paths for f in path)
        least = np.array([min(map(oracles.margin, path)) for path in paths])
        lengths = np.array([np.linalg.norm(d) for d in deltas[:, i]])
        variance = np.var([oracles.confidence(path[-1]) for path in paths])
        assert_allclose([row["theorem"][0], variances[i]], variance, rtol=1e-6)
        assert row["theorem"][2] == kept
        if kept:
            bound = (3 * beta * np.exp(-least.min())) ** 2 * np.mean(lengths**2)
            assert_allclose(row["theorem"][1], bound, rtol=1e-6)
            floor = min(least - global_beta * lengths / 8)
            bound = (3 * global_beta * np.exp(-floor)) ** 2 * np.mean(lengths**2)
            assert_allclose(row["certified"][1:], [bound, floor > 0], rtol=1e-6)

        view = x + deltas[0, i]
        change = abs(s - oracles.confidence(logits(view)))
        reach = head_beta * np.linalg.norm(features(x) - features(view))
        free = min(reach / 4, 3 * np.exp(-m) * np.expm1(reach))
        assert_allclose(row["change"], [change, free, 1], rtol=1e-6)
        assert row["proposition"][2] == (logits(view).argmax() == y)
        if row["proposition"][2]:
            epsilon = max(0, m - oracles.margin(logits(view)))
            assert_allclose(row["proposition"][:2], [change, 3 * reach * np.exp(epsilon - m)])
    assert 0 < found["theorem"].valid.sum() < len(images)


@settings(max_examples=200)
@given(st.integers(0, 2**32), st.sampled_from([0.01, 1, 5, 40]), st.sampled_from([1e-3, 0.1, 2]))
def test_no_valid_bound_is_violated(seed, scale, radius):
    bounds, _ = all_bounds(*draw(seed, scale, radius))
    assert bounds["lemma"].valid.all()
    assert bounds["change"].valid.all()
    for bound in bounds.values():
        assert_holds(bound)


def test_tight_lemma_is_an_equality_for_two_linear_classes():
    bound = jax.jit(lambda x: theory.lemma1(sigmoid_logits, x, 1.0, tight=True))(np.c_[[-3.0, 0.5]])
    assert_allclose(bound.value, bound.bound)
    assert bound.valid.all()


def test_printed_theorem_fails_and_the_corrected_one_holds():
    def theorem(printed):
        x, deltas = jnp.array([5.0]), jnp.array([[4.0], [-4.0]])
        return theory.theorem1(sigmoid_logits, x, deltas, 1.0, printed=printed)

    printed, corrected = jax.jit(lambda: (theorem(True), theorem(False)))()
    assert_allclose(printed, [0.0181, 0.000726, True], rtol=3e-3)
    assert_allclose(corrected, [0.0181, 2.17, True], rtol=3e-3)


def test_printed_proposition_fails_and_the_corrected_one_holds():
    def proposition(printed):
        x, view = jnp.array([[5.0], [8.0]]), jnp.array([[1.0], [7.9]])
        return theory.proposition1(sigmoid_logits, lambda x: x, x, view, 1.0, printed=printed)

    printed, corrected = jax.jit(lambda: (proposition(True), proposition(False)))()
    assert_allclose(printed, [[0.262, 3.53e-5], [0.0270, 3.35e-5], [True, True]], rtol=3e-3)
    assert_allclose(corrected.bound, [1.47, 3.71e-5], rtol=3e-3)


def test_a_tie_or_too_small_a_beta_is_flagged():
    @jax.jit
    def flags(x, beta):
        return [
            theory.lemma1(sigmoid_logits, x, beta).valid,
            theory.theorem1(sigmoid_logits, x, jnp.ones((1, 1)), beta).valid,
            theory.proposition1(sigmoid_logits, lambda x: x, x, x + 1, beta).valid,
        ]

    assert all(flags(np.ones(1), 1.0))
    assert not any(flags(np.ones(1), 0.9))
    assert not any(flags(np.zeros(1), 1.0))


def test_certifying_catches_a_dip_between_grid_points():
    def valid(certify):
        def logits(x):
            return sigmoid_logits(jnp.abs(x) - 0.1)  # the class flips near 0

        x, deltas = jnp.array([-1.0]), jnp.array([[2.0]])
        return theory.theorem1(logits, x, deltas, 1.0, intervals=3, certify=certify).valid

    assert jax.jit(lambda: (valid(False), valid(True)))() == (True, False)


@pytest.mark.parametrize("options", [{"certify": True}, {"intervals": 0}])
def test_theorem_refuses_settings_that_mean_nothing(options):
    with pytest.raises(InputError, match=next(iter(options))):
        theory.theorem1(sigmoid_logits, np.ones(1), np.ones((2, 1)), **options)
