"""What only an accelerator does by default, forced on the CPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxossl import runtime
from jaxossl.methods.paf import Paf
from jaxossl.methods.supervised import Supervised
from jaxossl.models.backbones import build_backbone
from jaxossl.training.step import compile_chunk
from jaxossl.training.trainer import Trainer
from tests.faults.toy import assert_close, curves, outcome, toy_task, toy_trainer


def test_chunks_from_a_table_on_the_device_give_the_result_of_single_steps(tmp_path):
    expected = outcome(toy_trainer(tmp_path / "single").train())
    task = toy_task(on_device=True)
    assert isinstance(task.take(np.arange(2)), jax.Array)
    # The first stage takes 5 + 3 steps; in the second, refreshes cut chunks to between 1 and 4.
    chunked = outcome(toy_trainer(tmp_path / "chunked", task=task, chunk_steps=5).train())
    assert_close(chunked, expected, 1e-5)
    assert chunked["memory"]["visits"].sum() == 16 * 6

    losses = [entry["loss"] for entry in curves(tmp_path / "single")]
    entries = curves(tmp_path / "chunked")
    ends = [entry["step"] for entry in entries]
    assert ends == [5, 8, 13, 18, 23, 24]
    means = [part.mean() for part in np.split(np.array(losses), ends[:-1])]
    np.testing.assert_allclose([entry["loss"] for entry in entries], means, rtol=1e-5)


@pytest.mark.slow
def test_a_chunk_augments_as_single_steps_do():
    task = toy_task(backbone=build_backbone("small-8"))
    trainer = Trainer(task, Supervised(batch_size=8).stages(task), 100)
    learner, state = trainer.learners[0], trainer.first_state()
    images = tuple(map(task.take, trainer.sampler(state).draw(0, 3)))
    together = jax.jit(jax.vmap(learner.views, (None, 0, 0)))(state.key, np.arange(3), images)
    for step in range(3):
        alone = jax.jit(learner.views)(state.key, step, tuple(part[step] for part in images))
        assert_close({name: view[step] for name, view in together.items()}, alone, 1e-5)


@pytest.mark.slow
def test_a_chunk_runs_in_bfloat16_and_keeps_its_state_in_float32(monkeypatch):
    task = toy_task(backbone=build_backbone("small-8"))
    stage = Paf(batch_size=8, unlabeled_batch_size=8).stages(task)[1]
    trainer = Trainer(task, [dataclasses.replace(stage, refresh=None)], 100)
    before = jax.device_get(trainer.first_state())
    rows = trainer.sampler(before).draw(0, 3)
    arguments = before, rows, tuple(map(task.take, rows)), 2
    _, exact = compile_chunk(trainer.learners[0])(*arguments)

    monkeypatch.setattr(runtime, "training_dtype", lambda: jnp.dtype(jnp.bfloat16))
    lowered = compile_chunk(trainer.learners[0]).lower(*arguments)
    convolutions = [line for line in lowered.as_text().splitlines() if "convolution" in line]
    assert convolutions and all(line.endswith("xbf16>") for line in convolutions)
    after, terms = lowered.compile()(*arguments)
    assert after.step == 2
    assert jax.tree.map(lambda x: x.dtype, after) == jax.tree.map(lambda x: x.dtype, before)
    assert all(term.dtype == jnp.float32 for term in terms.values())
    assert_close(terms, exact, 0.1)  # bfloat16 has 8 bits
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(after))
    scanned = trainer._round(after).scan(task.pool)
    assert scanned["logits"].dtype == np.float32 and np.isfinite(scanned["logits"]).all()
