"""Our own forms of convolution and BatchNorm, in each arithmetic that this machine has."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxossl import runtime
from jaxossl.methods.supervised import Supervised
from jaxossl.models.backbones import build_backbone
from jaxossl.models.convolution import convolve, plain_convolutions
from jaxossl.models.normalisation import batch_norm
from jaxossl.training.trainer import Trainer
from tests.faults.toy import toy_task

with_onednn = pytest.mark.skipif(
    not runtime.has_onednn(), reason="needs jax 0.11.2 and a CPU with bfloat16 instructions"
)


def by_loops(x, kernel, g, stride):
    """The convolution, and the gradients of Σ g · output, one tap at a time."""
    k, (_, height, width, _) = len(kernel), x.shape
    padded = np.pad(x, [(0, 0), (k // 2,) * 2, (k // 2,) * 2, (0, 0)])
    y, to_padded, to_kernel = np.zeros_like(g), np.zeros_like(padded), np.zeros_like(kernel)
    for i, j in np.ndindex(k, k):
        window = np.s_[:, i : i + height : stride, j : j + width : stride]
        y += padded[window] @ kernel[i, j]
        to_padded[window] += g @ kernel[i, j].T
        to_kernel[i, j] = np.tensordot(padded[window], g, ((0, 1, 2),) * 2)
    return y, to_padded[:, k // 2 : k // 2 + height, k // 2 : k // 2 + width], to_kernel


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=with_onednn)])
@settings(max_examples=12)
@given(
    shape=st.tuples(
        st.integers(1, 70), st.integers(1, 12), st.integers(1, 12), st.sampled_from([1, 3, 20])
    ),
    k=st.sampled_from([1, 3, 5, 7]),
    stride=st.sampled_from([1, 2]),
)
@example((67, 8, 8, 20), 3, 1)
@example((64, 8, 7, 20), 3, 2)
@example((34, 6, 6, 20), 1, 2)
@example((33, 16, 16, 3), 7, 2)
@example((32, 12, 12, 1), 5, 2)
@example((5, 2, 2, 20), 3, 1)
@example((801, 3, 3, 3), 3, 1)
def test_convolution_and_its_gradients_match_numpy_loops(dtype, shape, k, stride):
    rng = np.random.default_rng(0)
    count, height, width, channels = shape
    out = (count, -(-height // stride), -(-width // stride), 18)
    # Sums of these are exact in float32, so all that is left is the rounding of the result.
    x, kernel, g = (rng.integers(-1, 2, s) * 1.0 for s in (shape, (k, k, channels, 18), out))

    def both(x, kernel, g):
        y, pull_back = jax.vjp(lambda x, kernel: convolve(x, kernel, stride, True), x, kernel)
        return y, *pull_back(g)

    found = runtime.training_jit(both)(*(jnp.asarray(a, dtype) for a in (x, kernel, g)))
    for ours, exact in zip(found, by_loops(x, kernel, g, stride), strict=True):
        assert ours.dtype == dtype
        np.testing.assert_allclose(np.float32(ours), exact, rtol=2**-8 * (dtype == "bfloat16"))


@pytest.mark.parametrize(
    ("height", "width"), [(3, 3), (4, 4), (7, 5), (8, 8), (1, 9), (9, 9), (13, 14), (16, 16)]
)
def test_spectral_convolution_and_its_gradients_match_numpy_loops(height, width):
    rng = np.random.default_rng(0)
    shapes = (33, height, width, 32), (3, 3, 32, 18), (33, height, width, 18)
    x, kernel, g = (rng.normal(size=shape).astype(np.float32) for shape in shapes)

    def both(x, kernel, g):
        y, pull_back = jax.vjp(lambda x, kernel: convolve(x, kernel, 1, True), x, kernel)
        return y, *pull_back(g)

    traced = jax.jit(both).trace(x, kernel, g)
    assert "conv_general_dilated" not in str(traced.jaxpr)
    expected = by_loops(*(np.float64(a) for a in (x, kernel, g)), 1)
    for ours, exact in zip(traced.lower().compile()(x, kernel, g), expected, strict=True):
        np.testing.assert_allclose(ours, exact, atol=2e-6 * np.abs(exact).max())  # float32 rounding


class Normalised(nn.Module):
    slope: float
    flax: bool = False

    @nn.compact
    def __call__(self, x):
        if self.flax:
            return nn.leaky_relu(nn.BatchNorm(False, momentum=0.9, name="bn")(x), self.slope)
        return batch_norm(x, True, "bn", slope=self.slope)


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("slope", [0, 0.1, 1])
def test_batch_norm_its_statistics_and_its_gradients_match_flax(slope, on_cpu, monkeypatch):
    monkeypatch.setattr(runtime, "on_cpu", lambda: on_cpu)
    rng = np.random.default_rng(0)
    x, g = 1 + rng.normal(size=(2, 6, 5, 4, 3)).astype(np.float32)
    ours, flax = Normalised(slope), Normalised(slope, flax=True)
    first = flax.init(jax.random.key(0), x)
    jax.tree.map(np.testing.assert_array_equal, ours.init(jax.random.key(0), x), first)
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), first)

    def everything(module):
        def apply(params, x):
            return module.apply({**variables, "params": params}, x, mutable=["batch_stats"])

        y, pull_back, statistics = jax.vjp(apply, variables["params"], x, has_aux=True)
        return y, statistics, pull_back(g)

    found, expected = (jax.jit(everything, static_argnums=0)(module) for module in (ours, flax))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


def loss_and_start(backbone, count):
    net = build_backbone(backbone)
    x = np.random.default_rng(0).normal(size=(count, 12, 12, 3)).astype(np.float32)
    variables = jax.jit(net.init)(jax.random.key(0), x)

    def loss(params):
        images = jnp.asarray(x, runtime.training_dtype())
        y, _ = net.apply({**variables, "params": params}, images, True, mutable=["batch_stats"])
        return jnp.square(y.astype(jnp.float32)).mean()

    return loss, variables["params"]


def distance(found, expected):
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (found, expected))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@pytest.mark.parametrize(
    ("backbone", "count", "on_cpu"),
    [("small-8", 6, True), ("small-16", 32, True), ("small-8", 6, False)],  # 32 take spectra
)
def test_second_derivatives_match_those_of_the_plain_layers(backbone, count, on_cpu, monkeypatch):
    monkeypatch.setattr(runtime, "on_cpu", lambda: on_cpu)
    monkeypatch.setattr(runtime, "training_dtype", lambda: jnp.float32)
    loss, params = loss_and_start(backbone, count)

    def curvature():
        def steepness(params):
            return sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(jax.grad(loss)(params)))

        return jax.jit(jax.grad(steepness))(params)

    ours = curvature()
    monkeypatch.setattr(runtime, "on_one_device", lambda: False)
    with plain_convolutions():
        assert distance(ours, curvature()) < 1e-4


@with_onednn
@pytest.mark.parametrize("backbone", ["small", "wrn-10-2-c", "paf-cnn"])
def test_bfloat16_goes_through_onednn_and_errs_no_more_than_the_plain_layers(backbone, monkeypatch):
    loss, params = loss_and_start(backbone, 70)
    compiled = runtime.training_jit(jax.grad(loss)).lower(params).compile()
    assert "__onednn$convolution" in compiled.as_text()
    exact = jax.jit(jax.grad(loss))(params)
    monkeypatch.setattr(runtime, "on_cpu", lambda: False)  # bfloat16, as on an accelerator
    monkeypatch.setattr(runtime, "on_one_device", lambda: False)  # with Flax's BatchNorm
    plain = jax.jit(jax.grad(loss))(params)
    assert 0 < distance(compiled(params), exact) < 1.3 * distance(plain, exact)


def test_a_cpu_trains_in_float32_unless_onednn_is_in_use_and_full_precision_is_not_asked_for():
    def dtype_under(jit):
        return jit(lambda: jnp.zeros((), runtime.training_dtype()))().dtype

    assert dtype_under(runtime.training_jit) == ("bfloat16" if runtime.has_onednn() else "float32")
    assert dtype_under(jax.jit) == "float32"
    with jax.default_matmul_precision("highest"):
        assert dtype_under(runtime.training_jit) == "float32"


class NeedsFloat32(nn.Module):
    @nn.compact
    def __call__(self, images, train=False):
        spectrum = jnp.abs(jnp.fft.rfft2(images, axes=(1, 2)))
        return nn.Dense(4)(spectrum.reshape(len(images), -1))


def test_a_users_backbone_trains_and_scans_in_float32_on_a_cpu():
    task = dataclasses.replace(toy_task(), backbone=NeedsFloat32())
    last = Trainer(task, Supervised().stages(task), steps=2).train()
    assert np.isfinite(last.scan(task.pool)["logits"]).all()


@pytest.mark.parametrize("backbone", ["small", "wrn-10-1"])
def test_an_empty_batch_gives_no_features(backbone):
    net, x = build_backbone(backbone), jnp.zeros((0, 28, 28, 1))
    features, _ = jax.eval_shape(net.init_with_output, jax.random.key(0), x)
    assert features.shape[0] == 0
