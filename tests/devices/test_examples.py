"""The scripts in examples/, which the docs include."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import softmax

from jaxossl import data
from jaxossl.training import Learner, first_state
from tests.faults.processes import Process
from tests.faults.toy import assert_close, toy_task, toy_trainer
from tests.helpers import shapes

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def dataset(tmp_path):
    """Ten classes, of which the examples know six."""
    train, test = np.arange(200) % 10, np.arange(20) % 10
    arrays = {"x_train": shapes(train), "y_train": train, "x_test": shapes(test, 1), "y_test": test}
    np.savez(tmp_path / "toy.npz", **arrays)
    return tmp_path / "toy.npz"


def test_a_splits_arrays_pair_each_image_with_its_class(dataset):
    protocol = data.Protocol(known_classes=(7, 2), labels_per_class=3, pool_size=20, mismatch=0.25)
    split = data.protocol_split(protocol, 0, dataset)
    arrays, patterns = split.arrays(), shapes(np.arange(10), 2).astype(float)
    numbers = np.array([split.classes.index(n) if n in "27" else -1 for n in "0123456789"])
    for images, labels, count in zip(arrays[::2], arrays[1::2], (6, 20, 20), strict=True):
        assert images.shape == (count, 8, 8, 1) and images.dtype == np.uint8
        nearest = np.square(images[:, None] - patterns).sum(axis=(2, 3, 4)).argmin(axis=1)
        np.testing.assert_array_equal(labels, numbers[nearest])
    assert (arrays.pool_labels < 0).sum() == 5

    own = data.user_split((arrays.labeled, arrays.labels), arrays.pool).arrays(image_size=4)
    assert own.pool.shape == (20, 4, 4, 1) and own.pool_labels is own.test is None


def test_a_loop_of_ones_own_starts_from_the_trainers_first_state():
    trainer = toy_trainer(task=toy_task(seed=3))
    state = first_state(Learner.of(trainer.stages[0], trainer.task), trainer.task, 8)
    assert_close(state, trainer.first_state())
    assert (state.step, state.steps) == (0, 8) and "visits" in state.memory


@pytest.mark.slow
def test_the_jit_script_learns_and_scores(dataset):
    script = (EXAMPLES / "train_script.py").read_text("utf-8")
    for full, toy in {"seed=0)": f"seed=0, data={str(dataset)!r})", "300)": "150)"}.items():
        assert script.count(full) == 1
        script = script.replace(full, toy)
    exec(script, names := {})

    logits, unknown, truth = names["logits"], names["unknown"], names["split"].pool_labels
    plain = np.asarray(logits(names["images"]))
    assert (plain.argmax(axis=1) == truth)[~unknown].mean() > 0.8
    perturbed = np.stack([logits(view) for view in names["views"]])
    margin = np.diff(np.sort(perturbed)[..., -2:])[..., 0].mean(axis=0)
    variance = softmax([plain, *perturbed], axis=-1).max(axis=-1).var(axis=0)
    assert_close([names["margin"], names["variance"]], [margin, variance], 1e-3)
    assert margin[unknown].mean() < margin[~unknown].mean()


def run_pmap_script(path, first_score):
    names = runpy.run_path(str(path))
    state, images = jax.device_get(names["state"]), names["images"]
    assert state.step.tolist() == [30] * 4
    for copies in jax.tree.leaves(state.variables):  # devices saw different rows, yet stay alike
        assert (copies == copies[0]).all()

    model = names["learner"].model(jax.tree.map(lambda x: x[0], state))
    guesses = jax.jit(lambda x: model(x / 255)["logits"].argmax(axis=1))(images)
    np.testing.assert_array_equal(guesses, names["labels"])
    parallel = [np.ravel(names[name]) for name in (first_score, "instability")]
    assert_close(parallel, list(jax.jit(names["score"])(model, images)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "first_score"),
    [(EXAMPLES / "pmap_script.py", "margin"), (Path(__file__).with_name("pmap_0_2_0.py"), "doubt")],
    ids=["current", "0.2.0"],
)
def test_the_pmap_script_learns_and_scores_like_one_device(path, first_score):
    Process(run_pmap_script, path, first_score, devices=4).ends()
