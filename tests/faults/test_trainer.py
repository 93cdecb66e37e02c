"""Stopping, resuming and damage, on the trainer alone."""

import logging
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from jaxossl import storage
from jaxossl.errors import InputError, RunError
from jaxossl.models import Linear, Model, Network, SmallNet
from jaxossl.training import trainer as trainer_module
from jaxossl.training.checkpoints import Checkpoints, saved_steps
from jaxossl.training.history import History
from jaxossl.training.history_file import read_history
from jaxossl.training.stopping import StoppedError, stop_requests
from tests.faults.toy import Toy, assert_close, curves, outcome, toy_task, toy_trainer


def test_a_run_stopped_again_and_again_ends_like_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "HISTORY_ENTRIES", 3)  # so that stops fall between entries
    expected = outcome(toy_trainer(tmp_path / "unbroken").train())
    task, broken = toy_task(), tmp_path / "broken"

    def signalling(calls):
        """SIGTERM arrives when steps have fetched `calls` batches, or else in the next scan."""
        fetched = []

        def take(rows):
            fetched.append(rows.ndim == 2)
            if fetched[-1] and sum(fetched) == calls:
                signal.raise_signal(signal.SIGTERM)
            return task.take(rows)

        return replace(task, take=take)

    # At the end of a stage, and then within both a round and an entry of the history.
    for calls, step in ((8, 8), (10, 13)):
        with pytest.raises(StoppedError, match=f"Stopped at step {step} and saved"):
            toy_trainer(broken, task=signalling(calls)).train()

    class StoppedInScan(Toy):
        def refresh(self, run):
            run.archive["total"] += 1  # half-done work must not be saved
            signal.raise_signal(signal.SIGINT)
            super().refresh(run)

    with pytest.raises(StoppedError, match="step 16 and saved"):
        toy_trainer(broken, StoppedInScan()).train()

    assert_close(outcome(toy_trainer(broken).train()), expected)
    assert curves(broken) == curves(tmp_path / "unbroken")
    assert "mean_logit" in curves(broken)[-1]
    assert sorted(path.name for path in (broken / "checkpoints").iterdir()) == ["16", "24"]


def test_a_signal_that_comes_too_late_to_be_answered_is_passed_on():
    with pytest.raises(KeyboardInterrupt), stop_requests() as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop()


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(RunError, match=r"'pool' turned NaN .* step 11,.* of step 10, is kept"):
        toy_trainer(tmp_path, Toy(nan_from=2), checkpoint_seconds=0).train()
    kept = Checkpoints(tmp_path / "checkpoints", 0).latest()
    assert (kept["stage"], kept["state"]["step"]) == (1, 2)
    assert np.isfinite(kept["state"]["variables"]["params"]["backbone"]["Dense_0"]["kernel"]).all()
    assert curves(tmp_path)[-1]["step"] == 10


def tree(step):
    return {"weights": np.random.default_rng(step).random(2000), "step": step}


@pytest.fixture(scope="module")
def three_saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    for step in (9, 10, 11):
        Checkpoints(folder, 0).save(step, tree(step))
    return folder


@pytest.fixture
def saved(three_saved, tmp_path):
    return shutil.copytree(three_saved, tmp_path / "checkpoints")


def files_in(folder):
    return sorted((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)


def remove(path):
    path.unlink()


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, remove])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(saved, damage, caplog, capfd):
    damage(files_in(saved / "11")[-1])
    left = [path.read_bytes() for path in files_in(saved / "11")]
    checkpoints = Checkpoints(saved, 0)
    with caplog.at_level(logging.INFO):
        assert_close(checkpoints.latest(), tree(10))
    assert [record.name for record in caplog.records] == ["jaxossl"]
    assert "step 11 is damaged" in caplog.text and "back to that of step 10" in caplog.text
    assert capfd.readouterr() == ("", "")

    for step in (11, 12, 13):
        checkpoints.save(step, tree(step))
    assert saved_steps(saved) == [13, 12]
    assert sorted(p.read_bytes() for p in files_in(saved / "damaged-11-1")) == sorted(left)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [truncate, flip_a_bit, remove])
def test_no_damage_to_any_file_gives_wrong_numbers(three_saved, tmp_path, damage):
    for number, file in enumerate(files_in(three_saved / "11")):
        copy = shutil.copytree(three_saved, tmp_path / str(number))
        damage(copy / file.relative_to(three_saved))
        found = Checkpoints(copy, 0).latest()
        assert_close(found, tree(10 if (copy / "damaged-11-1").exists() else 11))


def test_with_every_checkpoint_damaged_the_run_never_starts_over_quietly(saved):
    for step in ("10", "11"):
        for file in files_in(saved / step):
            truncate(file)
    for _ in range(2):
        with pytest.raises(InputError, match=r"Every checkpoint in .* damaged \(steps 11, 10\)"):
            Checkpoints(saved, 0).latest()


def test_a_save_that_was_killed_is_ignored_and_cleared(saved):
    shutil.copytree(saved / "11", saved / "12.orbax-checkpoint-tmp")
    checkpoints = Checkpoints(saved, 0)
    assert checkpoints.latest()["step"] == 11
    checkpoints.save(12, tree(12))
    assert sorted(path.name for path in saved.iterdir()) == ["11", "12"]
    assert storage.pack(Checkpoints(saved, 0).latest()) == storage.pack(tree(12))


def overwrite(path):
    path.write_bytes(b"\xff" * path.stat().st_size)


def move_the_clock(path):
    path.write_bytes(path.read_bytes().replace(b'nsecs": ', b'nsecs": 99999'))


@pytest.mark.parametrize("damage", [truncate, remove, overwrite, move_the_clock])
def test_damage_to_an_older_checkpoint_stops_neither_resuming_nor_saving(saved, damage):
    for file in files_in(saved / "10"):
        damage(file)
    checkpoints = Checkpoints(saved, 0)
    assert_close(checkpoints.latest(), tree(11))
    checkpoints.save(12, tree(12))
    assert saved_steps(saved) == [12, 11]


def test_a_checkpoint_gives_back_whatever_a_method_may_keep(tmp_path):
    model = Model(Network(SmallNet(2), (("logits", Linear(3)),)), {"params": {"w": np.ones(2)}})
    kept = {
        "arrays": (np.zeros((0, 3), np.int32), np.array(True), np.arange(6.0).reshape(2, 3).T),
        "plain": (None, "text", 2**70, 0.1, -np.inf, {}, ()),
        "a": np.array([1], np.uint8),
        "a/b": np.array([2], np.float16),
        "a%2Fb": np.array([3], np.float16),
        "c.d": np.array([4]),
        "c": {"d": np.array([5])},
        "with a space": model,
    }
    Checkpoints(tmp_path, 0).save(1, kept)
    assert storage.pack(Checkpoints(tmp_path, 0).latest()) == storage.pack(kept)


ORBAX_ALONE = """
import sys
sys.modules.update(jaxossl=None, flax=None, optax=None, safetensors=None)
import numpy as np
import orbax.checkpoint as ocp

with ocp.CheckpointManager(sys.argv[1] + "/checkpoints") as manager:
    assert manager.all_steps() == [8, 24]
    state = manager.restore(manager.latest_step())["arrays"]["state"]
np.save(sys.argv[1] + "/kernel.npy", state["ema"]["params"]["backbone"]["Dense_0"]["kernel"])
"""


@pytest.mark.slow
def test_orbax_alone_restores_the_weights(tmp_path):
    trained = toy_trainer(tmp_path).train().model.variables["params"]["backbone"]["Dense_0"]
    subprocess.run([sys.executable, "-c", ORBAX_ALONE, tmp_path], check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "kernel.npy"), trained["kernel"])


def test_history_drops_redone_steps_and_a_line_cut_short(tmp_path):
    lines = '{"step": 1}\n{"step": 2}\n{"step": 3}\n{"st'
    (tmp_path / "history.jsonl").write_text(lines)
    history = History(tmp_path, resumed_at=2)
    history.add(3, "train", 1.0, {"loss": 0.5})
    history.close()
    assert [entry.get("loss") for entry in read_history(tmp_path / "history.jsonl")] == [
        None,
        None,
        0.5,
    ]


@pytest.mark.slow  # the reader imports TensorFlow where that is installed
def test_tensorboard_shows_a_redone_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for resumed_at, points in ((0, {1: 4.0, 2: 3.0, 3: 9.0}), (2, {3: 2.0})):
        history = History(tmp_path, resumed_at)
        for step, loss in points.items():
            history.add(step, "train", 1.0, {"loss": loss})
        history.close()
    shown = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [(point.step, point.value) for point in shown] == [(1, 4.0), (2, 3.0), (3, 2.0)]
