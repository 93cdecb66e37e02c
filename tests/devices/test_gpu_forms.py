"""The forms and the arithmetic that a GPU gets, computed on the CPU."""

import types

import jax
import numpy as np
import pytest

from jaxossl import runtime
from jaxossl.methods import optimizers
from jaxossl.models.folding import convolve_folded
from tests.core.test_layers import by_loops
from tests.faults.toy import assert_close


def pretend(monkeypatch, capability, kind="a GPU"):
    card = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    monkeypatch.setattr(runtime, "_first_device", lambda: card)


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        *((old, "float32") for old in ("6.1", "7.0", "7.5")),
        *((new, "bfloat16") for new in ("8.0", "8.6", "12.0", "gfx942")),
    ],
)
def test_a_gpu_trains_in_bfloat16_where_it_convolves_in_it(capability, dtype, monkeypatch):
    pretend(monkeypatch, capability)
    assert runtime.training_dtype() == dtype


@pytest.mark.parametrize(
    ("capability", "cudnn", "warned"),
    [("7.0", "9.29.0.40", True), ("6.1", "9.11.0.98", True), ("7.0", "9.10.2.21", False),
     ("7.0", "9.8.0.87", False), ("7.5", "9.29.0.40", False)],
)  # fmt: skip
def test_a_gpu_that_cudnn_dropped_gets_the_remedy(
    capability, cudnn, warned, monkeypatch, tmp_path, caplog
):
    (installed := tmp_path / f"nvidia_cudnn_cu12-{cudnn}.dist-info").mkdir()
    (installed / "METADATA").write_text(f"Name: nvidia-cudnn-cu12\nVersion: {cudnn}\n")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    pretend(monkeypatch, capability, "Tesla V100")
    runtime.warn_of_old_gpu.__wrapped__()
    assert ("Tesla V100" in caplog.text) == warned
    assert ("pip install nvidia-cudnn-cu12==9.10.2.21" in caplog.text) == warned


def muon_by_singular_values(kernel, gradient):
    """The first update at rate 1. Newton-Schulz steps are a polynomial in each singular value."""
    left, values, right = np.linalg.svd(gradient.reshape(-1, kernel.shape[-1]), False)
    values /= np.linalg.norm(values)
    for _ in range(4):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    rescaled = kernel * np.sqrt(kernel.shape[-1]) / np.linalg.norm(kernel)
    return rescaled - kernel - 0.1 * (left * values @ right).reshape(kernel.shape)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_muon_updates_each_kernel_as_if_it_were_alone(on_gpu, monkeypatch):
    if on_gpu:
        pretend(monkeypatch, "7.5")  # in float32, to compare closely
    shapes = [(3, 3, 3, 16), (1, 1, 4, 24), (3, 3, 8, 8), (1, 1, 6, 130), (3, 3, 8, 8)]
    rng = np.random.default_rng(0)
    kernels, gradients = (
        [np.float32(rng.normal(0, 3.0**n, shape)) for n, shape in enumerate(shapes)] for _ in "kg"
    )
    optimizer = optimizers.muon(1.0)(100)
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(kernels), kernels)
    for update, kernel, gradient in zip(updates, kernels, gradients, strict=True):
        expected = muon_by_singular_values(np.float64(kernel), np.float64(gradient))
        np.testing.assert_allclose(update, expected, rtol=1e-6, atol=1e-5)
    # Each batch of kernels takes four steps of three products. A GPU pads the small ones into one.
    program = jax.jit(optimizer.update).lower(gradients, optimizer.init(kernels), kernels)
    assert program.as_text().count("dot_general") == 12 * (2 if on_gpu else 4)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("k", [1, 3, 5])
@pytest.mark.parametrize("groups", [(1, 1), (2, 1), (2, 2), (4, 2), (4, 4)])
def test_a_folded_convolution_and_its_gradients_match_numpy_loops(groups, k, stride):
    rng = np.random.default_rng(0)
    shapes = (2, 5, 16, 3), (k, k, 3, 4), (2, -(-5 // stride), 16 // stride, 4)
    x, kernel, g = (np.float32(rng.integers(-3, 4, shape)) for shape in shapes)

    def both(x, kernel):
        y, pull_back = jax.vjp(lambda *a: convolve_folded(*a, stride, *groups), x, kernel)
        return y, *pull_back(g)

    assert_close(jax.jit(both)(x, kernel), by_loops(x, kernel, g, stride))
