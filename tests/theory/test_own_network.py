"""The per-model functions on plain Flax modules that know nothing of jaxossl."""

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxossl import theory
from jaxossl.errors import InputError
from jaxossl.models.heads import Linear
from jaxossl.models.network import Model, Network
from jaxossl.models.portable import portable_network
from tests.theory import oracles

SHAPE = (4, 4, 2)
IMAGES = np.random.default_rng(0).integers(0, 256, (2, *SHAPE), np.uint8)


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(3, (1, 1), name="stem")(x)
        y = nn.BatchNorm(not train, name="norm")(nn.Conv(3, (1, 1), name="branch")(x))
        x = nn.max_pool(nn.relu(x + y), (2, 2), (2, 2))
        x = nn.Dropout(0.5, deterministic=not train)(nn.avg_pool(x, (2, 2), (2, 2)))
        return nn.Dense(4, name="head")(x.reshape(len(x), -1))


def weights_of(network, shape=SHAPE, **arguments):
    rng = np.random.default_rng(0)

    def fill(path, leaf):
        is_variance = "'var'" in jax.tree_util.keystr(path)
        return rng.uniform(0.1, 2, leaf.shape) if is_variance else rng.normal(size=leaf.shape)

    def init(x):
        return network.init(jax.random.key(0), x, **arguments)

    return jax.tree.map_with_path(fill, jax.eval_shape(init, np.zeros((1, *shape))))


NET = Residual()
VARIABLES = weights_of(NET, train=False)
NORMS = {
    name: np.linalg.norm(np.squeeze(VARIABLES["params"][name]["kernel"]), 2)
    for name in ("stem", "branch", "head")
}


def logits(x):
    return NET.apply(VARIABLES, x, train=False)


WITH_WEIGHTS = {
    "bound": lambda: NET.bind(VARIABLES),
    "pair": lambda: (NET, flax.core.freeze(VARIABLES)),
    "model": lambda: Model(NET, VARIABLES),
}


def constant_by_hand():
    scale, variance = VARIABLES["params"]["norm"]["scale"], VARIABLES["batch_stats"]["norm"]["var"]
    batch_norm = np.max(np.abs(scale) / np.sqrt(variance + 1e-5))
    return NORMS["stem"] * (1 + NORMS["branch"] * batch_norm) / 2 * NORMS["head"]


@pytest.mark.parametrize("form", [*WITH_WEIGHTS, "function"])
def test_the_constant_lies_between_finite_differences_and_the_product_by_hand(form):
    model = WITH_WEIGHTS.get(form, lambda: logits)()
    one = jax.jit(lambda x: logits(x[None])[0])
    steepest = max(np.linalg.norm(oracles.finite_differences(one, x / 255), 2) for x in IMAGES)
    bound = theory.lipschitz_bound(model, IMAGES)
    assert_allclose(bound, [steepest, constant_by_hand(), True], rtol=1e-5)
    assert_allclose(theory.certified_beta(model, SHAPE), 2**0.5 * constant_by_hand())
    assert theory.head_weights(model) is None


@pytest.mark.parametrize(
    "model", [*WITH_WEIGHTS.values(), lambda: VARIABLES, lambda: VARIABLES["params"]]
)
def test_beta_emp_multiplies_every_kernel(model):
    estimate = theory.beta_emp(model(), steps=None)
    assert {name: float(norm) for name, norm in estimate.layers.items()} == pytest.approx(NORMS)
    assert_allclose(10**estimate.log10, np.prod([*NORMS.values()]))


def test_float32_one_sharded_layer_on_vectors_has_its_singular_value_as_every_answer():
    layer = nn.Dense(3, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "out")))
    variables = weights_of(layer, (5,))
    exact = np.linalg.norm(variables["params"]["kernel"].value, 2)
    model = layer.bind(variables)
    assert_allclose(theory.lipschitz_bound(model, jnp.ones((2, 5))), [exact, exact, 1], rtol=1e-5)
    assert_allclose(10 ** theory.beta_emp(model, steps=None).log10, exact, rtol=1e-5)


@pytest.mark.parametrize("shape", [SHAPE, list(SHAPE), (1, *SHAPE), IMAGES.shape])
def test_every_function_reads_a_shape_alike(shape):
    def mean(x):  # with one batch axis too many or too few, it would average over other axes
        return x.mean(axis=(1, 2))

    assert theory.certified_constant(mean, shape) == pytest.approx(1 / 4)
    assert theory.certified_lipschitz(mean, shape) == pytest.approx(1 / 4)
    assert theory.certified_beta(mean, shape) == pytest.approx(2**0.5 / 4)
    expected = np.broadcast_to(np.eye(2)[:, None, None] / 16, (2, 2, *SHAPE))
    assert_allclose(theory.compile_jacobians(mean, shape, chunk_size=2)(IMAGES), expected)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv(2, (3, 3), kernel_dilation=2), (8, 8, 2)),
        (nn.Conv(2, (3,), strides=2), (16, 2)),
        (nn.ConvTranspose(2, (3, 3), (2, 2)), (4, 4, 2)),
        (nn.Conv(2, (3, 3), padding="CIRCULAR"), (6, 6, 2)),
        (nn.Sequential([nn.Dense(2, use_bias=False), nn.sigmoid]), (3,)),
    ],
)
def test_other_layers_are_bounded_closely_from_above(layer, shape):
    model, x = layer.bind(weights_of(layer, shape)), np.zeros((1, *shape))
    matrix = jax.jit(jax.jacfwd(lambda x: layer.apply(model.variables, x)))(x)
    exact = np.linalg.norm(np.reshape(matrix, (-1, x.size)), 2)
    assert exact * (1 - 1e-9) <= theory.certified_lipschitz(model, shape) < 3.5 * exact


def flatten(x):
    return x.reshape(len(x), -1)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.LayerNorm(), "layers_1.*empirical_lipschitz"),
        (nn.gelu, "GELU.*empirical_lipschitz"),
        (nn.Dense(3, dtype=jnp.bfloat16), "bfloat16.*float32"),
    ],
)
def test_what_cannot_be_certified_is_named_and_still_has_a_lower_bound(layer, message):
    network = nn.Sequential([flatten, layer, nn.Dense(2)])
    model = network.bind(weights_of(network))
    with pytest.raises(InputError, match=message):
        theory.lipschitz_bound(model, IMAGES)
    assert theory.empirical_lipschitz(model, IMAGES).lipschitz > 0


def test_float32_a_stored_backbone_is_estimated_but_not_certified():
    network = Network(NET, (("logits", Linear(2)),))
    variables = jax.tree.map(np.float32, weights_of(network))
    stored = Model(portable_network(network, variables, SHAPE), variables)
    assert theory.beta_emp(stored).log10 == theory.beta_emp(Model(network, variables)).log10
    with pytest.raises(InputError, match="stored as a compiled program"):
        theory.lipschitz_bound(stored, IMAGES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.beta_emp(NET), "no weights"),
        (lambda: theory.beta_emp(logits), "variables alone"),
        (lambda: theory.beta_emp({"params": {"scale": np.ones(2)}}), "no parameter named 'kernel'"),
        (lambda: theory.beta_emp(VARIABLES, steps=0), "steps is 0"),
        (lambda: theory.lipschitz_bound(VARIABLES, IMAGES), "cannot be run"),
        (lambda: theory.lipschitz_bound((NET, VARIABLES["params"]), IMAGES), "batch_stats"),
        (lambda: theory.lipschitz_bound(logits, IMAGES[0]), "height, width, channels"),
        (lambda: theory.lipschitz_bound(logits, IMAGES[..., :1]), r"cannot run.*\(1, 4, 4, 1\)"),
        (lambda: theory.lipschitz_bound(logits, IMAGES.astype(int)), "uint8"),
        (lambda: theory.lipschitz_bound(lambda x: (x, x), IMAGES), "returns a tuple"),
        (lambda: theory.lipschitz_bound(lambda x: x, IMAGES), "one vector an image"),
        (lambda: theory.certified_lipschitz(logits, SHAPE, "features"), "no output 'features'"),
        (lambda: theory.certified_lipschitz(logits, IMAGES), "not the shape"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
