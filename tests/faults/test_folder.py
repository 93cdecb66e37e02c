"""What a run folder accepts, refuses and survives."""

import errno
import shutil
import time
from pathlib import Path

import pytest
import yaml

import jaxossl
from jaxossl.errors import InputError, RunError
from jaxossl.runs import folder as run_folder
from jaxossl.runs.config import resolve
from jaxossl.training.history import History
from jaxossl.training.rehearsal import Rehearsal
from tests.faults.toy import BACKBONE, METHOD, curves
from tests.helpers import open_set, shapes

SETTINGS = {"method": METHOD, "backbone": BACKBONE, "minutes": 1}


def fit(out, **changes):
    return jaxossl.fit(**open_set() | SETTINGS | changes, out=out)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rehearsal, "steps_within", lambda *_: 12)
        fit(out, checkpoint_seconds=1e6)
    return out


@pytest.fixture
def moved(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved é")


@pytest.fixture
def unfinished(moved):
    """As it was after the first of its two stages."""
    shutil.rmtree(moved / "checkpoints" / "12")
    for name in ("metrics.json", "model.safetensors", "pool.csv"):
        (moved / name).unlink()
    return moved


def test_a_moved_run_begun_with_minutes_resumes_its_plan(finished, unfinished, monkeypatch):
    monkeypatch.setattr(Rehearsal, "steps_within", lambda *_: 99)  # a faster machine
    monkeypatch.chdir(unfinished.parent)
    fit(unfinished.name, checkpoint_seconds=100)
    for name in ("config.yaml", "model.safetensors", "pool.csv"):
        assert (unfinished / name).read_bytes() == (finished / name).read_bytes()
    assert curves(unfinished) == curves(finished) and curves(finished)[-1]["step"] == 12


@pytest.mark.parametrize(
    ("key", "then", "named"),
    [
        ("arithmetic", "float32", None),  # as it is now, since the backbone is a user's
        ("arithmetic", "bfloat16", "begun with bfloat16 arithmetic."),
        ("versions", {"jax": "0.1"}, "begun with jax 0.1."),
    ],
)
def test_resuming_in_another_setup_is_warned_of(unfinished, caplog, key, then, named):
    record = yaml.safe_load((unfinished / "config.yaml").read_bytes())
    record["run"][key] = record["run"][key] | then if key == "versions" else then
    (unfinished / "config.yaml").write_text(yaml.safe_dump(record))
    fit(unfinished)
    assert named in caplog.text if named else "begun with" not in caplog.text


def test_a_finished_run_is_left_as_it_is(finished, moved):
    assert fit(moved).classes == ("0", "1", "2")
    assert contents(moved) == contents(finished)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed=0, but this command has 1"),
        ({"minutes": 2}, "minutes=1.0, but this command has 2.0"),
        ({"minutes": None, "steps": "paper"}, "steps=12, but this command has 'paper'"),
        ({"nan_from": 5}, "nan_from=1000000, but this command has 5"),
        ({"backbone": None}, "backbone=.*, but this command leaves it open"),
        ({"method": "supervised"}, "but this command has 'supervised'"),
        ({"unlabeled": shapes([0] * 120)}, "other data: the pool images"),
        ({"test": None}, "other data: the test images"),
    ],
)
def test_other_settings_or_data_are_refused_and_change_nothing(unfinished, changes, message):
    before = contents(unfinished)
    with pytest.raises(InputError, match=message):
        fit(unfinished, **changes)
    assert contents(unfinished) == before


def test_a_papers_schedule_is_not_resumed_as_the_default_one():
    paper = resolve(None, {"method": "paf", "steps": "paper"})
    about = {"run": {"chosen": ["steps"], "paper_schedule": True}}
    record = run_folder.as_mapping(paper) | {"steps": 250_000} | about
    assert run_folder.earlier_choices(Path("run"), record, paper) == {"steps": 250_000}
    with pytest.raises(InputError, match="steps=250000, but this command leaves it open"):
        run_folder.earlier_choices(Path("run"), record, resolve(None, {"method": "paf"}))


def test_a_newer_format_is_refused(moved):
    record = yaml.safe_load((moved / "config.yaml").read_bytes())
    record["run"]["format"] += 1
    (moved / "config.yaml").write_text(yaml.safe_dump(record))
    for use in (fit, jaxossl.load):
        with pytest.raises(InputError, match=r"has format 3, .* up to 2\. Upgrade"):
            use(moved)


@pytest.mark.parametrize("name", ["thesis.tex", "config.yaml"])
def test_an_out_that_holds_something_else_is_refused_untouched(tmp_path, name):
    (tmp_path / name).write_text("title: mine")
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=r"something else|not a jaxossl run|is a file"):
            fit(out)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "title: mine")]


def test_a_folder_in_use_is_refused(unfinished):
    with run_folder.claim(unfinished), pytest.raises(InputError, match="Another process"):
        fit(unfinished)


@pytest.mark.parametrize(
    "mistake", [{"labeled": "no/such/folder"}, {"backbone": "smal"}, {"steps": 1, "minutes": None}]
)
def test_bad_input_leaves_no_folder(tmp_path, mistake):
    with pytest.raises(InputError):
        fit(tmp_path / "run", **mistake)
    assert not (tmp_path / "run").exists()


def test_a_run_that_fails_before_its_first_checkpoint_blocks_nothing(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.faults.toy import Toy\n"
        "class Mine(Toy):\n"
        "    def begin(self, run): raise KeyError('a slip')\n"
    )
    with pytest.raises(KeyError, match="a slip"):
        fit(tmp_path / "run", method=f"{tmp_path}/mine.py:Mine", steps=12, minutes=None)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_disk_that_fills_at_any_result_file_costs_no_step(finished, moved, monkeypatch):
    (moved / "metrics.json").unlink()
    checkpoints, replace, failed = contents(moved / "checkpoints"), Path.replace, []

    def fail_once_for_each_file(partial, path):
        if path.name not in failed:
            failed.append(path.name)
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", fail_once_for_each_file)
    while "metrics.json" not in failed:
        with pytest.raises(RunError, match=r"Could not write in .*: No space left on device"):
            fit(moved)
        assert not (moved / "metrics.json").exists() and not list(moved.glob(".partial*"))
    fit(moved)
    assert {"history.jsonl", "model.safetensors", "pool.csv", "report.html"} < set(failed)
    assert contents(moved / "checkpoints") == checkpoints
    assert (moved / "pool.csv").read_bytes() == (finished / "pool.csv").read_bytes()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("file", ["history.jsonl", "events"])
def test_a_full_disk_under_the_curves_is_an_error_and_no_hang(tmp_path, monkeypatch, file):
    if file == "events":
        monkeypatch.setattr(time, "time_ns", lambda: 1)
        (tmp_path / "tensorboard").mkdir()
        (tmp_path / "tensorboard/events.out.tfevents.1").symlink_to("/dev/full")
    with pytest.raises(RunError, match="No space left on device"):
        history = History(tmp_path, 0)
        (tmp_path / "history.jsonl").unlink()
        (tmp_path / "history.jsonl").symlink_to("/dev/full")
        history.add(1, "train", 0.0, {"loss": 1.0})


def test_a_runs_config_file_asks_for_the_same_plan(finished):
    again = run_folder.as_mapping(resolve(finished / "config.yaml", {}))
    record = run_folder.read_record(finished)
    assert again == {key: record[key] for key in again} | {"minutes": None}


def test_a_runs_config_file_keeps_its_budget_of_images(tmp_path):
    """The budget also sets the length of the labels-only training."""
    plan = {"steps": 30, "images": 9000, "run": {"format": 1}}
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(plan))
    assert (resolve(path, {}).steps, resolve(path, {}).images) == (30, 9000)
    assert (resolve(path, {"steps": 5}).steps, resolve(path, {"steps": 5}).images) == (5, None)


@pytest.mark.parametrize("kernels", [None, "fused"])
def test_a_stored_config_that_names_kernels_resumes_and_repeats(finished, unfinished, kernels):
    path = unfinished / "config.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_bytes()) | {"kernels": kernels}))
    assert resolve(path, {}) == resolve(finished / "config.yaml", {})
    fit(unfinished)
    assert (unfinished / "pool.csv").read_bytes() == (finished / "pool.csv").read_bytes()
