"""What every method in the catalogue must do, on the real trainer.

All runs of a method have tables of one size, so they share its compiled steps.
"""

import signal
from collections import Counter
from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxossl import catalog, runtime, storage
from jaxossl.methods import Task
from jaxossl.models.layers import Conv
from jaxossl.models.normalisation import batch_norm
from jaxossl.models.tiles import map_batches
from jaxossl.predictor import infer
from jaxossl.training import trainer as training
from jaxossl.training.step import compile_chunk
from jaxossl.training.stopping import StoppedError
from jaxossl.training.table import image_table
from tests.helpers import compilations, shapes

pytestmark = pytest.mark.slow

CLASSES, LABELED, SIZE = 3, 60, 160
STEPS, BREAK_AT, SHORT, BATCH = 240, 205, 24, 12
TRUTH = np.concatenate([np.arange(LABELED) % CLASSES, np.arange(SIZE - LABELED) % 5])
TEST_TRUTH = np.arange(100) % 5


@storage.storable
class SuiteNet(nn.Module):
    """The least that has a convolution, BatchNorm, and early and late layers."""

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.relu(batch_norm(Conv(8, 3, 2, name="conv")(x, train), train, "bn"))
        return nn.relu(nn.Dense(32, name="dense")(x.reshape(len(x), -1)))


def task_of(images, labels, **held_out):
    take = image_table(images[:LABELED], images[LABELED:])
    return Task(
        take=take, labels=labels, classes=CLASSES, backbone=SuiteNet(), mirror=False, **held_out
    )


def usual_task(method):
    labels = np.where(np.arange(SIZE) < LABELED, TRUTH, -1)
    counts = method.hold_out(np.bincount(TRUTH[:LABELED]), False)
    rows = np.concatenate([np.flatnonzero(labels == k)[:n] for k, n in enumerate(counts)])
    labels[rows] = -1
    return task_of(shapes(TRUTH), labels, held_out=rows, held_out_labels=TRUTH[rows])


class Runs:
    """Trains one method, and keeps each stage's jitted step from one run to the next."""

    def __init__(self, name):
        self.method, self.steps = catalog.method_class(name)(), {}
        self.task, self.calls = usual_task(self.method), {}
        self.compilations = Counter()  # of each stage's step

    def train(self, task, steps, folder=None, break_at=None):
        """The model and detector. SIGTERM comes during step `break_at`."""
        self.taken = 0

        def kept_step(learner):
            jitted = self.steps.setdefault(learner.stage.name, compile_chunk(learner))

            def counted(*arguments):
                self.taken += 1
                if learner.stage.name not in self.calls:
                    self.calls[learner.stage.name] = learner, jax.eval_shape(tuple, arguments)
                if self.taken == break_at:
                    signal.raise_signal(signal.SIGTERM)
                with compilations() as compiled:
                    result = jitted(*arguments)
                self.compilations[learner.stage.name] += len(compiled)
                return result

            return counted

        stages = [
            replace(stage, streams=tuple(replace(s, size=BATCH) for s in stage.streams))
            for stage in self.method.stages(task)
        ]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(training, "compile_chunk", kept_step)
            last = training.Trainer(task, stages, steps, folder, checkpoint_seconds=1e6).train()
        detector = self.method.finish(last).detector
        return jax.device_get((last.model, detector))


def predict(model, detector, images=None):
    images = shapes(TEST_TRUTH, seed=1) if images is None else images
    return map_batches(_infer, images.__getitem__, np.arange(len(images)), model, detector)


def _infer(images, tile, model, detector):
    return infer(model, detector, None, images, mirror=False)


@pytest.fixture(scope="module", params=catalog.METHODS)
def runs(request):
    runs = Runs(request.param)
    runs.result = runs.train(runs.task, STEPS)
    runs.programs = dict(runs.compilations)
    return runs


def test_it_learns(runs):
    guesses = predict(*runs.result)["logits"].argmax(axis=1)
    assert (guesses == TEST_TRUTH)[TEST_TRUTH < CLASSES].mean() >= 0.9


def test_its_step_compiles_once_a_stage(runs):
    assert runs.programs == {stage.name: 1 for stage in runs.method.stages(runs.task)}


def test_its_step_traces_as_on_an_accelerator(runs, monkeypatch):
    """There, steps run in bfloat16 and in a loop, whose state must keep its shapes and types."""
    monkeypatch.setattr(runtime, "training_dtype", lambda: jax.numpy.bfloat16)
    for learner, (state, *inputs, count) in runs.calls.values():
        inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape[1:]), x.dtype), inputs)
        _, terms = jax.eval_shape(compile_chunk(learner), state, *inputs, count)
        assert {(term.shape, term.dtype.name) for term in terms.values()} == {((), "float32")}


def test_its_unknown_score_is_finite_and_not_saturated(runs):
    scores = predict(*runs.result)["unknown_score"]
    assert scores.shape == TEST_TRUTH.shape and np.isfinite(scores).all()
    assert len(np.unique(scores)) > 0.9 * len(scores)


def test_its_stored_model_predicts_the_same(runs, tmp_path):
    storage.save(runs.result, tmp_path / "model")
    np.testing.assert_equal(predict(*storage.load(tmp_path / "model")), predict(*runs.result))


def test_it_resumes_bit_for_bit(runs, tmp_path):
    with pytest.raises(StoppedError):
        runs.train(runs.task, STEPS, tmp_path, break_at=BREAK_AT)
    resumed = runs.train(runs.task, STEPS, tmp_path)
    assert runs.taken == STEPS - BREAK_AT
    np.testing.assert_equal(jax.tree.leaves(resumed), jax.tree.leaves(runs.result))


@pytest.mark.parametrize("pool", ["empty", "one image", "identical images"])
def test_it_survives_a_degenerate_pool(runs, pool):
    labels = np.arange(SIZE) % CLASSES
    images = shapes(labels)
    if pool == "identical images":
        images[:], labels[LABELED:] = images[0], -1
    elif pool == "one image":
        labels[-1] = -1
    predicted = predict(*runs.train(task_of(images, labels), SHORT), images)
    assert all(np.isfinite(values).all() for values in predicted.values())
