import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxossl import theory
from jaxossl.errors import InputError
from tests.theory import oracles

softmax_norm = jax.jit(theory.softmax_jacobian_norm)


def convolution_matrix(kernel, size, stride):
    k, pad = len(kernel), len(kernel) // 2
    out = [(n + 2 * pad - k) // stride + 1 for n in size]
    matrix = np.zeros((*out, kernel.shape[3], *size, kernel.shape[2]))
    for i, j, a, b in np.ndindex(*out, k, k):
        row, column = i * stride + a - pad, j * stride + b - pad
        if 0 <= row < size[0] and 0 <= column < size[1]:
            matrix[i, j, :, row, column] = kernel[a, b].T
    return matrix.reshape(np.prod(matrix.shape[:3]), -1)


@given(
    st.integers(0, 2**32),
    st.sampled_from([1, 2, 3, 5]),
    st.tuples(st.integers(1, 6), st.integers(1, 6)),
    st.integers(1, 3),
)
def test_convolution_bound_covers_the_explicit_matrix(seed, k, size, stride):
    kernel = np.random.default_rng(seed).normal(size=(k, k, 2, 3))
    exact = np.linalg.norm(convolution_matrix(kernel, size, stride), 2)
    assert exact <= theory.convolution_lipschitz(kernel, size, (stride, stride)) * (1 + 1e-12)


def test_convolution_bound_is_nearly_exact_at_stride_one():
    kernel = np.random.default_rng(0).normal(size=(3, 3, 2, 2))
    exact = np.linalg.norm(convolution_matrix(kernel, (12, 12), 1), 2)
    assert exact <= theory.convolution_lipschitz(kernel, (12, 12)) <= 1.05 * exact


def test_the_reshaped_norm_of_a_kernel_is_not_a_bound():
    ones = np.ones((3, 3, 1, 1))
    gain = np.linalg.eigvalsh(convolution_matrix(ones, (32, 32), 1))[-1]  # it is symmetric
    found = [np.linalg.norm(ones), gain, theory.convolution_lipschitz(ones, (32, 32))]
    assert_allclose(found, [3, 8.95, 9], rtol=1e-3)


def test_power_iteration_errs_low_and_converges():
    estimate = jax.jit(theory.power_iteration)
    matrix = np.diag([2.0, 1.0])
    assert_allclose(estimate(matrix, np.ones(2), 1), np.sqrt(17 / 5))  # 1.84
    assert_allclose(estimate(matrix, np.ones(2), 30), 2)
    assert estimate(0 * matrix, np.ones(2), 1) == 0


@given(st.integers(0, 2**32), st.sampled_from([0.1, 1, 5]))
def test_softmax_norm_matches_finite_differences_and_stays_under_one_half(seed, scale):
    logits = scale * np.random.default_rng(seed).normal(size=10)
    expected = np.linalg.norm(oracles.finite_differences(scipy.special.softmax, logits), 2)
    assert_allclose(softmax_norm(logits), expected, atol=1e-8)
    assert expected <= theory.softmax_lipschitz(10)


def test_printed_softmax_constant_is_too_small():
    logits = np.array([0.0, 0.0] + [-30.0] * 8)
    slope = np.linalg.norm(oracles.finite_differences(scipy.special.softmax, logits), 2)
    assert_allclose([slope, softmax_norm(logits)], theory.softmax_lipschitz(10))
    assert theory.softmax_lipschitz(10, printed=True) == pytest.approx(0.3)


def test_loss_constants_are_reached():
    def slope(loss, logits):
        return np.linalg.norm(oracles.finite_differences(loss, np.array(logits)))

    def l2(logits):
        return np.linalg.norm(scipy.special.softmax(logits) - [1, 0])

    entropy = slope(lambda logits: -scipy.special.log_softmax(logits)[0], [-30.0, 0.0])
    assert_allclose(theory.loss_lipschitz(3), 3 * slope(l2, [0.0, 0.0]))
    assert_allclose(theory.loss_lipschitz(3, "cross_entropy"), 3 * entropy)
    with pytest.raises(InputError, match="cross_entropy"):
        theory.loss_lipschitz(1, "entropy")


def test_float32_feature_beta_survives_a_large_shared_offset():
    weights = (1e4 + np.random.default_rng(0).normal(size=(5, 4))).astype(np.float32)
    expected = oracles.widest_pair(weights.T.astype(float))
    assert_allclose(jax.jit(theory.feature_beta)(weights), expected, rtol=1e-5)
