"""Sieve's rounds against the float64 oracle, on made-up outputs of a teacher.

test_losses.py compares its loss with the same oracle.
"""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxossl.methods import Task
from jaxossl.methods.sieve import Sieve
from tests.methods import sieve_oracle, toy

CLASSES, WIDTH, LABELED, POOL = 3, 8, 36, 150
LABEL_MIX, POOL_MIX = [0, 0, 1, 2], [0] * 2 + [1] * 10 + [2] * 3 + [3] * 5  # class 3 is unknown


class Scene:
    """A round in which the teacher's outputs for every row of the table are given."""

    def __init__(self, held_out=54, noise=0.8, sureness=1.0, progress=0.3, **settings):
        rng = np.random.default_rng(0)
        truth = np.r_[np.resize(LABEL_MIX, LABELED + held_out), np.resize(POOL_MIX, POOL)]
        features = 3 * np.eye(WIDTH)[truth] + rng.normal(1, noise, (len(truth), WIDTH))
        self.outputs = {
            "features": np.float32(features),
            "logits": np.float32(sureness * features[:, :CLASSES]),
            "unknown": np.float32(rng.normal(2.0 * (truth == CLASSES), 1))[:, None],
        }
        hidden, pool = np.split(np.arange(LABELED, len(truth)), [held_out])
        self.task = Task(
            take=None,
            labels=np.where(np.arange(len(truth)) < LABELED, truth, -1),
            classes=CLASSES,
            backbone=toy.Toy(),
            held_out=hidden,
            held_out_labels=truth[hidden],
            held_out_copies=pool[:2],
            declared_unknown=pool[[2, -1]],
        )
        # The round's sample lacks the last 8 rows. One of those is declared unknown, so it counts.
        self.screened = np.r_[pool[2:-8], pool[-1]]
        [self.stage] = Sieve(**settings).stages(self.task)
        self.run = replace(toy.toy_round(self.stage, self.task), progress=progress)
        self.run.scan = self.scan
        self.stage.begin(self.run)

    def scan(self, rows, view):
        assert view is self.stage.streams[0].views["light"]
        return {name: values[rows] for name, values in self.outputs.items()}

    def images(self, rows):
        return [{name: x[row].astype(float) for name, x in self.outputs.items()} for row in rows]

    def refresh(self):
        self.stage.refresh(self.run)
        return {name: np.float64(self.run.memory[name][self.screened]) for name in "uqw"}

    def expected_chances(self, **options):
        task = self.task
        labeled, held_out, pool = map(self.images, (task.labeled, task.held_out, self.screened))
        u = sieve_oracle.unknown_chances(labeled, task.labels[:LABELED], held_out, pool, **options)
        return np.where(np.isin(self.screened, task.declared_unknown), 1, u)


# The two sides minimise with different algorithms, and each stops near the minimum.
NEAR_THE_MINIMUM = 2e-3


@pytest.mark.parametrize("held_out", [54, 20, 8])
def test_the_chance_of_being_unknown_is_fitted_to_the_held_out_images(held_out):
    scene = Scene(held_out, noise=0.8 if held_out == 54 else 1.3)
    for use_head in (False, True):  # the unknown head has had no targets before the first round
        expected = scene.expected_chances(use_head=use_head)
        assert ((expected > 0.1) & (expected < 0.9)).sum() > 10
        assert_allclose(scene.refresh()["u"], expected, atol=NEAR_THE_MINIMUM)
        assert_allclose(scene.run.log["unknown_share"], expected.mean(), atol=NEAR_THE_MINIMUM)


def test_with_few_held_out_images_a_gap_in_the_pool_sets_the_chance():
    scene = Scene(held_out=8, noise=0.5)
    expected = scene.expected_chances(use_head=False, by_gap=True)
    assert abs(expected - scene.expected_chances(use_head=False)).max() > 0.1
    assert_allclose(scene.refresh()["u"], expected, atol=NEAR_THE_MINIMUM)


@pytest.mark.parametrize(
    ("sureness", "progress", "settings", "needs_the_mean"),
    [
        (1.0, 0.08, {}, True),
        (2.5, 0.6, {}, False),
        (1.0, 0.3, {"threshold": 0.6, "temperature": 0.5}, False),
    ],
)
def test_pseudo_labels_are_aligned_sharpened_and_weighted(
    sureness, progress, settings, needs_the_mean
):
    scene = Scene(sureness=sureness, progress=progress, **settings)
    ours, labels = scene.refresh(), scene.task.labels[:LABELED]
    pool = scene.images(scene.screened)
    q, w, needed = sieve_oracle.pseudo_labels(pool, ours["u"], labels, progress, **settings)
    assert (needed < settings.get("threshold", 0.9)) == needs_the_mean
    assert 0 < (w[ours["u"] < 1] > 0).mean() < 1
    assert_allclose(ours["q"], q, atol=1e-6)
    assert_allclose(ours["w"], w, atol=1e-6)


def test_training_draws_screened_images_by_their_chance_and_never_a_held_out_one():
    scene = Scene()
    expected = np.zeros(scene.task.size)
    expected[scene.screened] = 1 - scene.refresh()["u"] / 2
    sources = {view: stream.source for stream in scene.stage.streams for view in stream.views}
    assert_allclose(scene.run.memory[sources["pool"]], expected, atol=1e-6)
    hidden = np.r_[scene.task.held_out, scene.task.held_out_copies]
    for source in sources.values():
        assert not scene.run.memory[source][hidden].any()
    assert_array_equal(np.flatnonzero(scene.run.memory[sources["upright"]]), scene.task.pool[56:])


def test_the_pool_teaches_only_rotations_during_the_warm_up():
    scene = Scene(progress=0.079)
    scene.refresh()
    memory, model = scene.run.memory, scene.run.model
    assert not memory["screened"].any()
    batch = toy.toy_batch(scene.stage, scene.task, 0.079)
    batch = replace(batch, drawn={**batch.drawn, "pool": 0 * batch.drawn["pool"]})

    def terms(params, memory):
        return scene.stage.loss(toy.training_net(model, params), batch, memory)[0]

    found = jax.jit(terms)(model.variables["params"], memory)
    assert {name for name, value in found.items() if value != 0} == {"supervised", "turn"}
