import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxossl import theory
from jaxossl.errors import InputError
from jaxossl.models.heads import Linear, Mlp
from jaxossl.models.network import Model, Network
from jaxossl.models.resnet import ResNet
from jaxossl.models.scaling import Standardise
from jaxossl.models.small import SmallNet, TwoLayerCnn
from jaxossl.models.vit import VisionTransformer
from jaxossl.models.wideresnet import WideResNet
from jaxossl.predictor import Predictor
from tests.theory import oracles

SHAPE = (4, 4, 2)


def random_model(backbone, head=None, seed=0):
    heads = (("other", Mlp(2)), ("logits", head or Linear(3)))
    network = Network(backbone, heads, Standardise())
    rng = np.random.default_rng(seed)

    def fill(path, leaf):
        if path[-1].key in ("var", "std"):
            return rng.uniform(0.1, 2, leaf.shape)
        return 0.3 * rng.normal(size=leaf.shape)

    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, *SHAPE)))
    return Model(network, jax.tree.map_with_path(fill, shapes))


def as_loaded(model):
    return Predictor(model, None, ("a", "b", "c"), SHAPE, None, False, None)


LINEAR_MAPS = {
    "residual": lambda x: x + 0.1 * x,
    "mean": lambda x: x.mean(axis=(1, 2)),
    "scaling": lambda x: (x - 3) / np.array([0.5, 0.1]),
    "copies": lambda x: jnp.concatenate([x, 2 * x]),
    "broadcast": lambda x: x[..., :1] * np.ones(5) + np.ones((3, 1, 1, 1)),
    "average pool": lambda x: nn.avg_pool(x, (2, 2), (2, 2)),
    "dense": lambda x: jnp.einsum("kc,nhwc->nhwk", np.arange(6.0).reshape(3, 2), x),
    "subsampling": lambda x: x[:, ::2, ::2],
    "repeated rows": lambda x: x[:, np.array([0, 0, 0, 2])],
    "split": lambda x: 3 * jnp.split(x, 2, axis=-1)[1],
    "stack": lambda x: jnp.stack([x, 2 * x], axis=-1),
    "checkpoint": jax.checkpoint(lambda x: x * np.array([0.5, 3])),
    "groups": lambda x: jax.lax.conv_general_dilated(
        x, np.array([[[[2.0, -3]]]]), (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 2
    ),
}


@pytest.mark.parametrize("name", LINEAR_MAPS)
def test_each_linear_rule_gives_the_norm_of_the_explicit_matrix(name):
    function = LINEAR_MAPS[name]
    matrix = np.reshape(jax.jit(jax.jacfwd(function))(np.zeros((1, *SHAPE))), (-1, 32))
    assert_allclose(theory.certified_constant(function, SHAPE), np.linalg.norm(matrix, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.relu(3 * x),
        lambda x: nn.leaky_relu(x, 0.1),
        lambda x: nn.leaky_relu(-x, 4.0),
        lambda x: jnp.maximum(x, 0.2 * x),
        lambda x: nn.max_pool(x, (2, 2), (2, 2)),
        lambda x: nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))),  # 4 windows share the peak
    ],
)
def test_each_piecewise_linear_rule_is_reached_at_a_single_peak(function):
    peak = np.zeros((1, *SHAPE))
    peak[0, 1, 1, 0] = 1
    gain = np.linalg.norm(jax.jit(function)(peak))
    assert_allclose(theory.certified_constant(function, peak.shape), gain)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 55 * x / jnp.linalg.norm(x),  # contrast normalisation
        lambda x: x * x,
        lambda x: jnp.where(x > 1, x, 0.1 * x),  # the pieces do not meet
        lambda x: jnp.where(x > 0, x + 1, x),
        lambda x: jnp.where(x[:, ::-1] > 0, x, 0.1 * x),
        lambda x: (lambda a, b, _: jnp.where(a > 0, b, 0.1 * b))(*jnp.split(x, 3, axis=1)),
        lambda x: x[:, x.argmax()],
        lambda x: (x > 0) * 1.0,
        lambda x: x.astype(int) * 1.0,
    ],
)
def test_functions_with_no_lipschitz_constant_are_refused(function):
    with pytest.raises(InputError, match="Cannot certify"):
        theory.certified_constant(function, (3,))


def test_attention_and_broken_weights_are_refused_but_unused_operations_are_not():
    transformer = random_model(VisionTransformer(width=4, depth=1, heads=1, mlp_width=4, patch=2))
    with pytest.raises(InputError, match=r"Attention.*empirical_lipschitz"):
        theory.certified_lipschitz(transformer, SHAPE)
    with pytest.raises(InputError, match="NaN"):
        theory.certified_constant(lambda x: x * np.array([1, np.nan]), (2,))
    assert theory.certified_constant(lambda x: (x * x, 2 * x)[1], (3,)) == 2


@pytest.mark.parametrize(
    "variant", [*"AD", *(pytest.param(name, marks=pytest.mark.slow) for name in "BC")]
)
def test_wideresnet_bound_is_the_product_of_its_blocks(variant):
    model = random_model(WideResNet(10, 1, variant))
    params, running = (model.variables[key]["backbone"] for key in ("params", "batch_stats"))
    epsilon = 1e-3 if variant == "C" else 1e-5

    def batch_norm(params, running, name, epsilon=epsilon):
        return np.max(np.abs(params[name]["scale"]) / np.sqrt(running[name]["var"] + epsilon))

    def convolution(layer, side, stride=1):
        return theory.convolution_lipschitz(layer["kernel"], (side, side), (stride, stride))

    expected = (
        convolution(params["conv1"], 4) / model.variables["constants"]["scaling"]["std"].min()
    )
    for name, side, stride in [("block1_0", 4, 1), ("block2_0", 4, 2), ("block3_0", 2, 2)]:
        block = params[name]
        first = 1 if variant in "AB" and stride == 2 else batch_norm(block, running[name], "bn1")
        shortcut = first * convolution(block["shortcut"], side, stride) if stride == 2 else 1
        branch = convolution(block["conv1"], side, stride) * batch_norm(block, running[name], "bn2")
        expected *= shortcut + first * branch * convolution(block["conv2"], side // stride)
    expected *= batch_norm(params, running, "bn1", 1e-3 if variant in "BC" else 1e-5)

    head = model.variables["params"]["logits"]["kernel"]
    assert_allclose(theory.certified_lipschitz(model, SHAPE), expected * np.linalg.norm(head, 2))
    assert_allclose(theory.certified_beta(model, SHAPE), expected * oracles.widest_pair(head.T))


@pytest.mark.parametrize(
    ("backbone", "head"),
    [
        (TwoLayerCnn(), Mlp(3, slope=0.1)),
        pytest.param(SmallNet(2), None, marks=pytest.mark.slow),
        pytest.param(ResNet(18, 2), None, marks=pytest.mark.slow),
        pytest.param(WideResNet(10, 1), None, marks=pytest.mark.slow),
    ],
)
def test_lower_bounds_match_finite_differences_and_stay_under_the_certified(backbone, head):
    model = random_model(backbone, head)
    images = np.random.default_rng(0).integers(0, 256, (3, *SHAPE), np.uint8)
    logits = jax.jit(lambda x: model(x[None])["logits"][0])
    jacobians = [oracles.finite_differences(logits, image / 255, 1e-5) for image in images]

    loaded = as_loaded(model)
    lower, bound = (
        theory.empirical_lipschitz(loaded, images),
        theory.lipschitz_bound(loaded, images),
    )
    assert_allclose(lower.lipschitz, max(np.linalg.norm(j, 2) for j in jacobians), rtol=1e-4)
    assert_allclose(lower.beta, max(map(oracles.widest_pair, jacobians)), rtol=1e-4)
    assert bound.valid
    assert lower.lipschitz == bound.value <= bound.bound
    assert lower.beta <= theory.certified_beta(loaded, SHAPE)


@pytest.mark.slow
def test_float32_a_loaded_model_serves_the_table_and_the_certificate():
    loaded = as_loaded(jax.tree.map(jnp.asarray, random_model(SmallNet(2))))
    images = np.random.default_rng(0).integers(0, 256, (3, *SHAPE), np.uint8)
    table = theory.sample_table(
        loaded.logits, loaded.features, images, head_weights=theory.head_weights(loaded)
    )
    bound = theory.lipschitz_bound(loaded, images)
    assert_allclose(table["jacobian_norm"].max(), bound.value, rtol=1e-5)
    assert_allclose(theory.certified_constant(loaded.logits, SHAPE), bound.bound, rtol=1e-5)
    assert table["lemma1_valid"].all()


def shallow(kernel, scale, x):
    """Few enough layers that the bound is within reach, so a wrong rule would show."""
    y = jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )
    return nn.max_pool(x + nn.leaky_relu(scale * y, 0.1), (3, 3), (2, 2), "SAME")


shallow_jacobian = jax.jit(jax.jacfwd(shallow, argnums=2))


@given(st.integers(0, 2**32), st.sampled_from([0.0, 3.0]))
def test_no_jacobian_exceeds_the_certified_constant(seed, offset):
    rng = np.random.default_rng(seed)
    kernel, scale = offset + rng.normal(size=(3, 3, 2, 2)), rng.normal(size=2)
    x = rng.normal(size=(1, *SHAPE))
    local = np.linalg.norm(np.reshape(shallow_jacobian(kernel, scale, x), (-1, 32)), 2)
    assert local <= theory.certified_constant(lambda x: shallow(kernel, scale, x), x.shape)


def test_beta_emp_multiplies_the_backbone_and_the_classifier_only():
    model = random_model(TwoLayerCnn())
    params = model.variables["params"]
    layers = {f"backbone/{name}": params["backbone"][name] for name in ("conv1", "conv2", "dense")}
    expected = {
        name: np.linalg.norm(layer["kernel"].reshape(-1, layer["kernel"].shape[-1]), 2)
        for name, layer in (layers | {"logits": params["logits"]}).items()
    }
    exact, one_step = theory.beta_emp(model, steps=None), theory.beta_emp(model)
    assert {name: float(n) for name, n in exact.layers.items()} == pytest.approx(expected)
    assert_allclose(10**exact.log10, math.prod(expected.values()))
    assert all(n / 2 < one_step.layers[name] < n for name, n in expected.items())


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(True, epsilon=0.0)(x).reshape(len(x), -1)


def test_beta_emp_misses_batch_norm_and_can_be_differentiated():
    def model(weight):
        params = {"backbone": {"BatchNorm_0": {"scale": np.ones(1), "bias": np.zeros(1)}}}
        params["logits"] = {"kernel": jnp.full((1, 1), weight)}
        running = {"backbone": {"BatchNorm_0": {"mean": np.zeros(1), "var": np.full(1, 0.01)}}}
        network = Network(Normalised(), (("logits", Linear(1, bias=False)),))
        return Model(network, {"params": params, "batch_stats": running})

    estimate = jax.jit(jax.value_and_grad(lambda w: 10 ** theory.beta_emp(model(w)).log10))
    assert_allclose(estimate(2.0), [2, 1])
    assert_allclose(theory.lipschitz_bound(model(2.0), np.zeros((1, 1, 1, 1))), [20, 20, True])
