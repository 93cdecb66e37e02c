"""The command line under kills, signals and a full disk."""

import random
import signal
import subprocess
import time

import pytest

from jaxossl.training.checkpoints import Checkpoints, saved_steps
from tests.faults.processes import Process, cli
from tests.faults.toy import TOY, curves
from tests.helpers import command, open_set_files

pytestmark = pytest.mark.slow
PAF = ["--method", "paf", "--backbone", "small-8", "--set", "batch_scale=0.0625"]
OFTEN, SELDOM = ["--set", "checkpoint_seconds=0"], ["--set", "checkpoint_seconds=1e6"]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return ["train", *open_set_files(tmp_path_factory.mktemp("data"))]


def newest(out):
    return max(saved_steps(out / "checkpoints"), default=0)


def is_saving(out):
    return any((out / "checkpoints").glob("*tmp*"))


def assert_same_run(one, other):
    for name in ("model.safetensors", "pool.csv"):
        assert (one / name).read_bytes() == (other / name).read_bytes()
    assert curves(one) == curves(other)


def test_paf_killed_round_a_stage_change_and_a_refresh_ends_bit_for_bit(train, tmp_path):
    # 20 steps of warm-up, and then refreshes before steps 20 and 47.
    arguments, out = [*train, *PAF, "--steps", 75], tmp_path / "broken"
    Process(cli, *arguments, "--out", tmp_path / "unbroken").ends()
    for step in (10, 35):
        process = Process(cli, *arguments, *OFTEN, "--out", out)
        process.until(lambda step=step: newest(out) >= step).send(signal.SIGKILL)
        process.ends(-signal.SIGKILL)
    assert "Resuming from step" in Process(cli, *arguments, "--out", out).ends()
    assert_same_run(out, tmp_path / "unbroken")
    assert len({entry.get("kept_share") for entry in curves(out)} - {None}) == 2


def test_twenty_kills_lose_only_the_steps_since_the_last_checkpoint(train, tmp_path):
    arguments, out = [*train, *TOY, "--steps", 150], tmp_path / "broken"
    Process(cli, *arguments, "--out", tmp_path / "unbroken").ends()
    rng, during_a_save = random.Random(0), 0
    for kill in range(20):
        before = newest(out)
        process = Process(cli, *arguments, *OFTEN, "--out", out)
        if kill % 4 == 0:  # while it starts, restores or compiles
            time.sleep(rng.uniform(0, 0.8))
        else:
            goal = min(before + rng.randint(3, 5), 140)
            process.until(lambda goal=goal: newest(out) >= goal)
            if kill % 2:
                process.until(lambda: is_saving(out))
            time.sleep(rng.uniform(0, 0.01 if kill % 2 else 0.05))
        seen = newest(out)
        process.send(signal.SIGKILL)
        assert "damaged" not in process.ends(-signal.SIGKILL)
        assert before == 0 or f"step {before}." in process.output or kill % 4 == 0
        assert newest(out) >= seen
        during_a_save += is_saving(out)
    assert during_a_save >= 2 and newest(out) > 50  # the second stage begins at step 50
    Process(cli, *arguments, "--out", out).ends()
    assert_same_run(out, tmp_path / "unbroken")
    assert not [*out.rglob("*tmp*"), *out.rglob(".partial*")]


def test_sigterm_saves_and_a_second_process_is_refused_meanwhile(train, tmp_path):
    arguments = [*train, *TOY, "--steps", 300_000, *SELDOM]
    history = tmp_path / "history.jsonl"
    first = Process(cli, *arguments, "--out", tmp_path)
    first.until(lambda: history.exists() and history.stat().st_size)
    first.send(signal.SIGSTOP)
    assert "Another process is running" in Process(cli, *arguments, "--out", tmp_path).ends(2)
    first.send(signal.SIGTERM)
    first.send(signal.SIGCONT)
    lines = first.ends(1).splitlines()
    assert 1000 <= newest(tmp_path) < 2000  # it stopped before its second entry
    assert lines[-1] == (
        f"Error: Stopped at step {newest(tmp_path)} and saved. The same command resumes it."
    )
    assert len(lines) == 4  # the classes, the data, the plan and that: nothing from Orbax


def waits_for_its_data():
    from jaxossl.runs import pipeline

    pipeline.open_split = lambda *_, **__: (print("loading", flush=True), time.sleep(600))
    pipeline.run(pipeline.Config(), None)


def test_sigterm_outside_training_ends_the_process_with_a_message():
    process = Process(waits_for_its_data)
    process.until(lambda: "loading" in process.output).send(signal.SIGTERM)
    assert "The same command resumes" in process.ends(1)


def test_a_checkpoint_that_does_not_fit_leaves_the_earlier_ones(train, tmp_path):
    arguments = [*train, *TOY, "--steps", 90, "--out", tmp_path]
    process = Process(cli, *arguments, *OFTEN).until(lambda: newest(tmp_path) >= 3)
    process.send(signal.SIGTERM)
    process.ends(1)
    saved = saved_steps(tmp_path / "checkpoints")
    # split.json takes 17 kB and a checkpoint over 100.
    for limit, place in ((5_000, tmp_path), (50_000, tmp_path / "checkpoints")):
        output = Process(cli, *arguments, *OFTEN, file_limit=limit).ends(1)
        assert f"Error: Could not write in {place}: File too large. What was saved" in output
        assert saved_steps(tmp_path / "checkpoints") == saved and not is_saving(tmp_path)
    assert Checkpoints(tmp_path / "checkpoints", 0).latest()["state"]["step"] == saved[0]


FILLING = """
mount -t tmpfs -o size=320k tmpfs "$0" || exit 99
"$@"; echo "status $?"; ls "$0/run/checkpoints"
mount -o remount,size=20m "$0"; "$@"; echo "status $?"
"""


def test_a_run_that_fills_a_real_disk_goes_on_when_there_is_room(train, tmp_path):
    """The disk is a tmpfs in a mount namespace of its own. One checkpoint fits, two do not."""
    if subprocess.run("unshare -Urm true", shell=True, capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    run = command(*train, *TOY, *SELDOM, "--steps", 90, "--out", tmp_path / "run")
    script = ["unshare", "-Urm", "sh", "-c", FILLING, tmp_path, *run]
    done = subprocess.run(script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode == 99:
        pytest.skip("may not mount a tmpfs")
    assert "No space left on device. What was saved is kept." in done.stdout, done.stdout
    assert "status 1\n30\n" in done.stdout and "Resuming from step 30." in done.stdout
    assert done.stdout.endswith("status 0\n") and "Traceback" not in done.stdout
