"""Each method's terms, their gradients and what a step writes, against float64 oracles."""

import copy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxossl import catalog
from jaxossl.methods import losses, optimizers
from jaxossl.methods.shared.look_ahead import first_meta_state, meta_step
from jaxossl.models.network import Model
from tests.methods import oracles, rival_oracles, sieve_oracle, toy

draw_among = losses.draw_among


@pytest.fixture(autouse=True)
def last_allowed_instead_of_a_draw(monkeypatch):
    def last(key, allowed):
        return (allowed * jnp.arange(1, allowed.shape[1] + 1)).argmax(axis=1)

    monkeypatch.setattr(losses, "draw_among", last)


class Step:
    """One made-up step of a method's stage."""

    def __init__(
        self, name, number=-1, classes=3, progress=0.15, seen=True, turns="predict", **settings
    ):
        rng = np.random.default_rng(2)
        backbone = toy.ToyMaps() if name == "bdmatch" else None
        task = toy.toy_task(classes, backbone, held_out=np.arange(20, 30), turns=turns)
        self.stage = catalog.method_class(name)(**settings).stages(task)[number]
        self.model = toy.toy_model(self.stage)
        if name == "opencos" and self.stage.start:
            variables = self.stage.start(self.model.variables, None)
            self.model = Model(self.model.network, toy.random_like(variables, rng))
        self.params = self.model.variables["params"]
        copies = 4 if self.stage.name == "contrastive" else 1
        self.batch = toy.toy_batch(self.stage, task, progress, copies)

        def distributions(count):
            return np.float32(rng.dirichlet(np.full(classes, 0.4), count))

        visits = np.float32(np.arange(toy.SIZE) % 4)[:, None]
        visits[task.held_out] *= seen
        widths = (classes,) if name == "ds3l" else (toy.WIDTH, toy.WIDTH)
        self.memory = {
            "recent": distributions(128),
            "sums": visits * distributions(toy.SIZE),
            "soft labels": distributions(toy.SIZE),
            "validation": task.spread(task.held_out),
            "validation_rows": task.held_out,
            "margin": np.float32(0.3),
            "meta": jax.tree.map(lambda x: 4 * x, first_meta_state(rng, *widths)),
            "q": distributions(toy.SIZE),
            "u": rng.random(toy.SIZE, np.float32),
            "w": rng.random(toy.SIZE, np.float32),
            "stability": rng.random(toy.SIZE, np.float32),
            "weights": rng.random(toy.SIZE, np.float32),
            "guesses": rng.integers(classes, size=toy.SIZE),
        }
        self.memory |= rival_oracles.memory_of(name, task, rng, seen)

    def numpy(self, params=None):
        return toy.Numpy(params or self.params, self.model.variables["batch_stats"])


def case(name, oracle, **options):
    words = "".join(f"-{key}={value}" for key, value in options.items())
    return pytest.param(name, oracle, options, id=name + words)


CASES = [
    case("sieve", sieve_oracle.loss, progress=0.4),
    case("sieve", partial(sieve_oracle.loss, rotation_task=False), turns="augment", classes=2),
    case("supervised", oracles.supervised),
    case("pseudolabel", oracles.pseudolabel),
    case("fixmatch", oracles.fixmatch),
    case("uda", oracles.uda),
    case("uasd", oracles.uasd, progress=0.3),
    case("uasd", oracles.uasd, progress=0.19),
    case("uasd", oracles.uasd, progress=0.5, seen=False, classes=2),
    case("ds3l", oracles.ds3l, progress=0.7),
    case("ccssl", oracles.ccssl),
    case("t2t", oracles.t2t, number=0, classes=2),
    case("t2t", oracles.t2t, classes=4),
    case("orca", oracles.simclr, number=0),
    case("orca", oracles.orca),
    case("openmatch", oracles.openmatch, number=0, classes=2),
    case("openmatch", oracles.openmatch),
    case("iomatch", oracles.iomatch, progress=0.003),
    case("iomatch", partial(oracles.iomatch, align=True), align=True),
    case("osp", rival_oracles.osp, classes=4),
    case("osp", rival_oracles.osp, seen=False, classes=2),
    case("prosub", rival_oracles.prosub),
    case("prosub", rival_oracles.prosub, progress=0.09, classes=4),
    case("scomatch", rival_oracles.scomatch),
    case("scomatch", partial(rival_oracles.scomatch, both=True), both_views=True, seen=False),
    case("bdmatch", rival_oracles.bdmatch, drop_path=0.0),
    case("bdmatch", rival_oracles.bdmatch, drop_path=0.0, rotation=True, progress=0.003),
    case("openldn", oracles.openldn, number=0),
    case("openldn", partial(oracles.uda, head="open"), novel_classes=1),
    case("opencos", oracles.opencos),
    case("csi", oracles.csi, number=0),
    case("csi", oracles.pseudolabel),
]


@pytest.mark.parametrize(("name", "oracle", "options"), CASES)
def test_terms_gradients_and_state_follow_the_paper(name, oracle, options):
    step = Step(name, **options)
    direction = toy.random_like(step.params, np.random.default_rng(3))

    @jax.jit
    def ours(params, direction, memory):
        def loss(params):
            net = toy.training_net(step.model, params)
            terms, written = step.stage.loss(net, step.batch, memory)
            return terms, (written, net.statistics["batch_stats"])

        return jax.jvp(loss, (params,), (direction,), has_aux=True)

    def theirs(distance):
        f, memory = (
            step.numpy(toy.moved(step.params, direction, distance)),
            toy.float64(step.memory),
        )
        return oracle(f, step.numpy(), step.batch, memory), (memory, f.statistics)

    terms, slopes, state = ours(step.params, direction, step.memory)
    (expected, expected_state), ahead, behind = theirs(0), theirs(1e-7)[0], theirs(-1e-7)[0]
    assert terms.keys() == expected.keys()
    for term, value in expected.items():
        assert_allclose(terms[term], value, rtol=2e-4, err_msg=term)
        slope = (ahead[term] - behind[term]) / 2e-7
        assert_allclose(slopes[term], slope, rtol=2e-3, atol=1e-5, err_msg=term)
    jax.tree.map(partial(assert_allclose, rtol=1e-4, atol=1e-5), state, expected_state)


@pytest.mark.slow
def test_no_two_methods_have_the_same_losses():
    """At equal settings, so that a copy with other defaults does not count as another method."""

    def total_loss(step):
        def terms(params, memory):
            return step.stage.loss(toy.training_net(step.model, params), step.batch, memory)[0]

        return round(float(sum(jax.jit(terms)(step.params, step.memory).values())), 4)

    def losses_by_stage(name):
        method, equal = catalog.method_class(name)(), {"threshold": 0.5, "temperature": 0.5}
        settings = {key: value for key, value in equal.items() if hasattr(method, key)}
        stages = range(len(method.stages(toy.toy_task(3))))
        return tuple(total_loss(Step(name, number, **settings)) for number in stages)

    names = [name for name in catalog.METHODS if not name.endswith("-no-pretrain")]
    assert len({losses_by_stage(name) for name in names}) == len(names)


@pytest.mark.parametrize("name", ["ds3l", "openldn"])
def test_look_ahead_gradient_equals_nested_finite_differences(name):
    step = Step(name, number=0, progress=0.9)
    x, oracle, meta = step.batch, getattr(oracles, name), step.memory["meta"]["params"]
    direction = jax.tree.map(lambda p: np.random.default_rng(4).normal(size=p.shape), meta)

    def labeled_loss(params):
        f = step.numpy(params)
        if name == "ds3l":
            return oracles.ce(f.p(f(x["ahead labeled"])[0]), x.labels["ahead labeled"])
        return oracles.ce(
            f.p(f(x["labeled"], x["weak"], x["strong"])[0], "open"), x.labels["labeled"]
        )

    def objective(params, distance=0.0):
        memory = {"meta": {"params": toy.moved(meta, direction, distance)}}
        return sum(oracle(step.numpy(params), step.numpy(), x, memory, trial=True).values())

    def gradient(function, params):
        leaves, structure = jax.tree.flatten(toy.float64(params))
        at, slopes = function(structure.unflatten(leaves)), copy.deepcopy(leaves)
        for leaf, slope in zip(leaves, slopes, strict=True):
            for index in np.ndindex(leaf.shape):
                leaf[index] += 1e-7
                slope[index] = (function(structure.unflatten(leaves)) - at) / 1e-7
                leaf[index] -= 1e-7
        return structure.unflatten(slopes)

    # By the chain rule, the slope is −0.001 times a mixed second difference of the objective.
    ahead = toy.moved(step.params, gradient(objective, step.params), -1e-3)
    wish, h = gradient(labeled_loss, ahead), 1e-6
    corners = [
        a * b * objective(toy.moved(step.params, wish, a * h), b * h)
        for a in (1, -1)
        for b in (1, -1)
    ]
    expected = -1e-3 * sum(corners) / (4 * h * h)

    net = toy.training_net(step.model, step.params)
    memory = jax.jit(lambda memory: step.stage.look_ahead(net, x, memory))(step.memory)
    ours = toy.float64(memory["meta"]["mean"])  # Adam's first moment: a tenth of the gradient
    slope = 10 * sum(jax.tree.leaves(jax.tree.map(np.vdot, ours, direction)))
    assert abs(expected) > 1e-6
    assert_allclose(slope, expected, rtol=1e-2)
    assert net.statistics["batch_stats"] is step.model.variables["batch_stats"]


def test_meta_step_is_adam():
    memory, value, m, v = {"meta": {"params": 1.0, "mean": 0.0, "variance": 0.0}}, 1.0, 0.0, 0.0
    for t, gradient in enumerate([0.3, -2.0, 0.5], start=1):
        memory = jax.jit(meta_step)(memory, gradient, 0.1, t - 1)
        m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        value -= 0.1 * m / (1 - 0.9**t) / ((v / (1 - 0.999**t)) ** 0.5 + 1e-8)
        assert_allclose(memory["meta"]["params"], value, rtol=1e-5)


def test_draw_among_is_uniform_over_the_allowed_columns():
    allowed = np.tile([True, False, True, True, False], (6000, 1))
    counts = np.bincount(jax.jit(draw_among)(jax.random.key(0), allowed), minlength=5)
    assert_allclose(counts, [2000, 0, 2000, 2000, 0], rtol=0.08)


def test_stepped_schedule_drops_at_each_point():
    schedule = jax.jit(jax.vmap(optimizers.stepped(0.2, at=(0.3, 0.6))))
    assert_allclose(schedule(np.array([0, 0.29, 0.3, 0.59, 0.9])), [1, 1, 0.2, 0.2, 0.04], 1e-6)
