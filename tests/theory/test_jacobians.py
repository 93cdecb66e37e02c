import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxossl import theory
from tests.theory import oracles


@pytest.mark.parametrize(("batch", "classes"), [((), 4), ((2, 3), 8)])  # 8 is above the 6 inputs
def test_derivatives_match_finite_differences(batch, classes):
    rng = np.random.default_rng(0)
    weights, x = oracles.random_weights(rng, classes), rng.random((*batch, *oracles.SHAPE))
    logits, reference = oracles.network(weights)[0], oracles.network(weights, np)[0]
    functions = (
        theory.jacobian,
        theory.jacobian_norm,
        theory.local_beta,
        theory.confidence_gradient,
    )
    jacobian, norm, beta, gradient = jax.jit(lambda x: [f(logits, x) for f in functions])(x)

    assert jacobian.shape == (*batch, classes, *oracles.SHAPE)
    assert gradient.shape == x.shape
    for i in np.ndindex(batch):
        rows = oracles.finite_differences(reference, x[i])
        slope = oracles.finite_differences(lambda x: oracles.confidence(reference(x)), x[i])
        assert_allclose(np.reshape(jacobian[i], rows.shape), rows, atol=1e-8)
        assert_allclose(norm[i], np.linalg.norm(rows, 2), rtol=1e-7)
        assert_allclose(beta[i], oracles.widest_pair(rows), rtol=1e-7)
        assert_allclose(np.ravel(gradient[i]), slope, atol=1e-8)


def every_quantity(weights, x, deltas):
    logits, features = oracles.network(weights)
    beta = theory.feature_beta(weights[1])
    bounds = [
        theory.lemma1(logits, x),
        theory.theorem1(logits, x, deltas, intervals=2),
        theory.proposition1(logits, features, x, x + deltas[0], beta),
        theory.confidence_change(logits, features, x, x + deltas[0], beta),
    ]
    sensitivities = [theory.jacobian_norm(logits, x), theory.local_beta(logits, x)]
    return jnp.stack(sensitivities + [part for bound in bounds for part in bound[:2]], axis=-1)


def test_quantities_compose_with_jit_vmap_and_grad_and_have_finite_gradients_at_zero():
    rng = np.random.default_rng(1)
    weights, x = oracles.random_weights(rng), rng.random((2, *oracles.SHAPE))
    deltas = 0.05 * rng.normal(size=(3, *oracles.SHAPE))
    batched = jax.jit(every_quantity)
    mapped = jax.jit(
        jax.vmap(jax.value_and_grad(lambda *a: every_quantity(*a).sum(), 1), (None, 0, None))
    )

    totals, gradients = mapped(weights, x, deltas)
    assert_allclose(totals, batched(weights, x, deltas).sum(axis=-1), rtol=1e-10)
    expected = oracles.finite_differences(lambda x: np.sum(batched(weights, x, deltas)), x)
    assert_allclose(np.ravel(gradients), expected, rtol=1e-5)

    constant = (0 * weights[0], 0 * weights[1])
    assert np.isfinite(mapped(weights, x, 0 * deltas)[1]).all()
    assert np.isfinite(mapped(constant, x, deltas)[1]).all()


def test_float32_keeps_its_precision_at_margins_where_the_confidence_rounds_to_one():
    margins = np.array([20.0, 40.0, 70.0])
    x = jnp.asarray(margins[:, None])

    @jax.jit
    def measure(x):
        logits = oracles.sigmoid_logits
        return (
            theory.confidence_gradient(logits, x)[:, 0],
            theory.lemma1(logits, x),
            theory.theorem1(logits, x[:2], jnp.array([[1.0], [-1.0]])),
            theory.proposition1(logits, lambda x: x, x, x - 1, 1.0),
        )

    gradient, lemma, theorem, proposition = measure(x)
    gap = np.exp(-margins)
    assert gradient.dtype == np.float32
    assert_allclose([gradient, lemma.value, lemma.bound], [gap] * 3, rtol=1e-5)
    assert_allclose(theorem.value, (gap[:2] * np.sinh(1)) ** 2, rtol=1e-5)
    assert_allclose(proposition[:2], [gap * (np.e - 1), gap * np.e], rtol=1e-5)
    assert not np.isnan(
        np.concatenate([np.ravel(a) for a in jax.tree.leaves(measure(x * 100))])
    ).any()
