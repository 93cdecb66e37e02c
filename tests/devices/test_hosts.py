"""Two processes on loopback, and how a process learns that it is one of several."""

import json
import os
import signal
import socket
import subprocess

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from PIL import Image

import jaxossl
from jaxossl import hosts, storage
from jaxossl.data import open_source, read_table
from jaxossl.data.stores import FileStore
from jaxossl.errors import InputError
from jaxossl.frozen import embed_source
from jaxossl.models.pretrained import load_pretrained
from jaxossl.models.small import TwoLayerCnn
from jaxossl.runs.folder import claim
from jaxossl.training.checkpoints import saved_steps
from tests.exchange import made
from tests.faults.processes import Process, cli
from tests.faults.toy import (
    BACKBONE,
    METHOD,
    TOY,
    assert_close,
    curves,
    outcome,
    toy_task,
    toy_trainer,
)
from tests.frozen.test_embedding import directly
from tests.helpers import open_set_files
from tests.methods.toy import Toy
from tests.pretrained.tiny import write_dinov2

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
EXPLICIT = {"JAXOSSL_COORDINATOR": "node:12", "JAXOSSL_PROCESSES": "2", "JAXOSSL_RANK": "1"}


@pytest.mark.parametrize(
    "environment",
    [
        {},
        STEP | {"SLURM_NTASKS": "1"},
        STEP | {"SLURM_ARRAY_TASK_ID": "0"},
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2"},  # a batch script without srun
        STEP | {"JAXOSSL_PROCESSES": "1"},
        STEP | {"SLURM_STEP_NUM_TASKS": "1"},  # srun --preserve-env -n 1, in a job of two tasks
        STEP | {"SLURM_PTY_PORT": "4000"},  # srun --pty, whose task a container hides
    ],
)
def test_a_process_works_alone(environment):
    assert hosts.cluster(environment) is None


@pytest.mark.skipif(not os.access("/proc/self/fd", os.F_OK), reason="needs Linux, as Slurm does")
def test_the_shell_of_an_interactive_step_works_alone_but_a_step_started_from_it_joins():
    def joins(pid):
        return bool(hosts.cluster(STEP | {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(pid)}))

    terminal = os.openpty()
    for task_input, expected in ((terminal[1], False), (subprocess.PIPE, True)):
        with subprocess.Popen(["sleep", "300"], stdin=task_input) as task:
            found = joins(task.pid)
            task.kill()
        assert found == expected
    for end in terminal:
        os.close(end)


@pytest.mark.parametrize(
    ("visible", "tasks", "more", "expected"),
    [
        ("0", "2", {"SLURM_GPUS_PER_TASK": "1"}, [[0], [0]]),
        ("3", "2", {}, [[0], [0]]),  # --gpu-bind=single:1
        ("2,3", "2", {"SLURM_GPUS_PER_TASK": "a100:2"}, [[0, 1], [0, 1]]),
        ("0,1", "2", {"SLURM_GPUS_PER_TASK": "1"}, [[0], [1]]),  # with --gpu-bind=none
        ("0,1,2,3", "4(x2)", {}, [[0], [1], [2], [3]]),  # --gpus-per-node=4, as all below
        ("0,1,2,3", "2(x12)", {}, [[0, 1], [2, 3]]),
        ("0,1,2,3", "1(x2)", {}, [[0, 1, 2, 3]]),
        ("0,1,2,3", "2,4", {}, [[0], [1]]),
        ("0,1,2,3", "1(x2)", {"JAX_LOCAL_DEVICE_IDS": "1,2"}, [None]),  # JAX reads it
    ],
)
def test_each_task_of_a_node_takes_its_share_of_the_gpus_it_sees(visible, tasks, more, expected):
    step = STEP | {"CUDA_VISIBLE_DEVICES": visible, "SLURM_STEP_TASKS_PER_NODE": tasks} | more
    found = [hosts.cluster(step | {"SLURM_LOCALID": str(n)}) for n in range(len(expected))]
    assert [arguments["local_device_ids"] for arguments in found] == expected


def test_explicit_variables_come_before_slurm():
    assert hosts.cluster(STEP)["cluster_detection_method"] == "slurm"
    found = hosts.cluster(STEP | EXPLICIT)
    assert (found["coordinator_address"], found["num_processes"], found["process_id"]) == (
        "node:12",
        2,
        1,
    )


@pytest.mark.parametrize(
    "slip", [{"JAXOSSL_RANK": "2"}, {"JAXOSSL_PROCESSES": ""}, {"JAXOSSL_COORDINATOR": "node"}]
)
def test_incomplete_variables_are_refused(slip):
    with pytest.raises(InputError, match="HOST:PORT"):
        hosts.cluster(EXPLICIT | slip)


def job(slurm=False):
    """The environments of two hosts."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    address = f"127.0.0.1:{port}"
    for rank in "01":
        env = {hosts.COORDINATOR: address, hosts.PROCESSES: "2", hosts.RANK: rank}
        if slurm:
            env = STEP | {"SLURM_PROCID": rank, "SLURM_LOCALID": "0"}
        yield env | {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": address}


def on_both(function, *arguments):
    """Call `function` on two hosts of two devices each, and return what they print."""
    processes = [Process(function, *arguments, env=env, devices=2) for env in job()]
    return [process.ends() for process in processes]


def two_hosts(arguments, out, slurm=False, second=(), file_limit=None):
    """The second host is given another --out, which it must never create."""
    outs = ["--out", out], ["--out", out.with_name("never"), *second]
    return [
        Process(cli, *arguments, *more, env=env, file_limit=file_limit)
        for env, more in zip(job(slurm), outs, strict=True)
    ]


@pytest.mark.slow
def test_two_hosts_stop_resume_and_finish_as_one(tmp_path):
    arguments = ["train", *open_set_files(tmp_path, pool=37), *TOY, "--steps", 45]
    out = tmp_path / "two"
    first, second = two_hosts([*arguments, "--set", "checkpoint_seconds=0"], out)
    first.until(lambda: max(saved_steps(out / "checkpoints"), default=0) >= 3)
    second.send(signal.SIGTERM)  # not the writer
    endings = {process.ends(1).splitlines()[-1] for process in (first, second)}
    step = saved_steps(out / "checkpoints")[0]
    assert endings == {f"Error: Stopped at step {step} and saved. The same command resumes it."}

    for process in two_hosts(arguments, out, file_limit=50_000):
        assert "Error: Could not write in" in process.ends(1)

    said, unsaid = (process.ends() for process in two_hosts(arguments, out, slurm=True))
    assert "on 2 hosts" in said and f"Resuming from step {step}." in said and "accuracy" in said
    assert "Resuming" not in unsaid and "accuracy" not in unsaid
    said, _ = (process.ends() for process in two_hosts(arguments, out))
    assert "finished already" in said
    assert not (tmp_path / "never").exists()

    Process(cli, *arguments, "--out", tmp_path / "one", float32=True).ends()
    tables = [read_table(folder / "pool.csv") for folder in (out, tmp_path / "one")]
    assert len(tables[0]["path"]) == 37
    assert_close(*(np.array(table["confidence"], float) for table in tables), 1e-4)
    assert [entry["step"] for entry in curves(out)] == list(range(1, 46))


@pytest.mark.slow
def test_two_hosts_share_a_clock_and_refusals(tmp_path):
    arguments = ["train", *open_set_files(tmp_path), *TOY, "--minutes", 0.01]
    out = tmp_path / "run"
    with claim(out):
        for process in two_hosts(arguments, out):
            assert "Another process is running" in process.ends(2)
    for process in two_hosts(arguments, out, second=["--seed", 1]):
        assert "The hosts have different data or settings" in process.ends(2)
    for process in two_hosts(arguments, out):
        process.ends()
    assert (out / "metrics.json").exists()


def spy(owner, name, note):
    """From now on in this process, the list gets `note` of each call's positional arguments."""
    notes, function = [], getattr(owner, name)

    def noting(*arguments, **keywords):
        notes.append(note(*arguments))
        return function(*arguments, **keywords)

    setattr(owner, name, noting)
    return notes


def train_from_a_table_on_the_device(folder):
    hosts.connect()
    gathered = spy(multihost_utils, "process_allgather", np.size)
    for start in ("fresh", "resumed"):
        found = outcome(toy_trainer(folder, task=toy_task(on_device=True)).train())
        storage.save(found, folder.with_name(f"{start} {jax.process_index()}"))
    assert max(gathered) == 2  # the flags for stopping and saving


@pytest.mark.slow
def test_hosts_gather_neither_the_table_nor_weights_memory_or_a_resumed_state(tmp_path):
    on_both(train_from_a_table_on_the_device, tmp_path / "run")
    expected = outcome(toy_trainer().train())
    for name in ("fresh 0", "fresh 1", "resumed 0", "resumed 1"):
        assert_close(storage.load(tmp_path / name), expected, 1e-4)


PIXELS = np.random.default_rng(0).integers(256, size=(21, 12, 12, 3), dtype=np.uint8)
DAMAGED = [3, 18]


@pytest.fixture
def photos(tmp_path):
    """Rows 0 to 20, of which two are damaged, and a copy of the first."""
    for row, pixels in enumerate([*PIXELS, PIXELS[0]]):
        path = tmp_path / "photos" / ("cat", "dog", "fox")[row // 8] / f"{row:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        if row in DAMAGED:
            path.write_text(f"no image {row}")
    return tmp_path / "photos"


def spy_on_decoding():
    return spy(FileStore, "read", lambda store, rows, format: len(rows))


def embed(photos, caches, name):
    hosts.connect()
    rank, hosts.BLOCK_BYTES = jax.process_index(), 100  # so that a message has several blocks
    os.environ["JAXOSSL_CACHE"] = str(caches[rank])
    decoded = spy_on_decoding()
    pretrained = load_pretrained(photos.with_name("model"), 12)
    found = embed_source(open_source(photos, labeled=True), pretrained)
    storage.save([found.images, found.skipped, sum(decoded)], photos.with_name(f"{name} {rank}"))


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_hosts_embed_a_share_each_of_what_no_cache_holds(tmp_path, photos, shared, monkeypatch):
    write_dinov2(tmp_path / "model")
    pretrained, source = load_pretrained(tmp_path / "model", 12), open_source(photos, labeled=True)
    caches = [tmp_path / "first", tmp_path / ("first" if shared else "second")]
    for cache, rows in zip(caches, ([0, 1, 2], [2, 4, 5]), strict=True):
        monkeypatch.setenv("JAXOSSL_CACHE", str(cache))
        embed_source(source.select(rows), pretrained)

    expected = directly(pretrained, PIXELS[np.delete(np.arange(22), DAMAGED) % 21])
    for name, share in (("cold", 8), ("warm", 1)):  # only the damaged are tried again
        on_both(embed, photos, caches, name)
        first, second = (storage.load(tmp_path / f"{name} {rank}") for rank in "01")
        np.testing.assert_equal(first, second)
        features, skipped, decoded = first
        assert_close(features, expected, 1e-5)
        assert [path[-6:] for path, _ in skipped] == ["03.png", "18.png"] and decoded == share


def meet_faults(photos):
    hosts.connect()
    rank, source = jax.process_index(), open_source(photos, labeled=False)
    pretrained = load_pretrained(photos.with_name("model"), 12)
    with pytest.raises(InputError, match="different data"):
        embed_source(source.select([rank]), pretrained)
    with pytest.raises(InputError, match="different data"):
        made.predictor(TwoLayerCnn()).predict(PIXELS[rank : rank + 2], together=True)

    os.environ["JAXOSSL_CACHE"] = str(cache := photos.with_name(f"cache {rank}"))
    embed_source(source.select([]), pretrained)
    if rank == 1:
        next((cache / "features").iterdir()).write_bytes(b"x" * 5000)
    with pytest.raises(InputError, match=r"cache 1.*delete it"):
        embed_source(source, pretrained)


@pytest.mark.slow
def test_all_hosts_refuse_different_images_and_end_with_one_hosts_error(tmp_path, photos):
    write_dinov2(tmp_path / "model")
    on_both(meet_faults, photos)


def use_the_run(run, photos):
    run = run if os.environ.get(hosts.RANK) != "1" else run.with_name("on the first host only")
    out, decoded = run.parent / f"table {os.environ.get(hosts.RANK)}.csv", spy_on_decoding()
    with pytest.raises(SystemExit, match=r"^0$"):
        cli("predict", run, photos, "--out", out)
    with pytest.raises(SystemExit, match=r"^0$"):
        cli("evaluate", run, "--test", photos, "--json")
    assert sum(decoded) == 2 * 22 // jax.process_count()


@pytest.mark.slow
def test_hosts_share_predict_and_evaluate_and_only_the_first_writes(tmp_path, photos):
    run = made.run_folder(tmp_path / "run", made.predictor(TwoLayerCnn()))
    alone = Process(use_the_run, run, photos).ends()
    first, second = on_both(use_the_run, run, photos)
    assert "03.png" in first and "{" not in second and not (tmp_path / "table 1.csv").exists()
    shared, single = (json.loads(text[text.index("{") :])["test"] for text in (first, alone))
    assert_close(shared.pop("calibration_error"), single.pop("calibration_error"), 1e-4)
    assert shared == single
    found, expected = (read_table(tmp_path / f"table {rank}.csv") for rank in (0, None))
    assert len(found["path"]) == 22 and found["label"].count("") == 2
    for name in ("confidence", "unknown_score"):
        assert_close(
            *(
                np.array([cell or 0 for cell in table.pop(name)], float)
                for table in (found, expected)
            ),
            1e-4,
        )
    assert found == expected


def predict_on_one_host(run, expected):
    # One image leaves the second host without a share.
    assert_close(jaxossl.predict(run, PIXELS[:1], together=True)["confidence"], expected[:1], 1e-5)
    assert jax.process_count() == 2
    trained = jaxossl.fit((PIXELS, np.arange(21) % 2), method=METHOD, backbone=BACKBONE, steps=3)
    if jax.process_index() == 1:
        assert_close(jaxossl.predict(run, PIXELS)["confidence"], expected, 1e-5)
        assert len(trained.predict(PIXELS)["label"]) == 21
    hosts.anyone(False)


@pytest.mark.slow
def test_predict_in_python_needs_no_other_host(tmp_path):
    run = made.run_folder(tmp_path / "run", made.predictor(Toy()))  # stored as a program
    Process(jaxossl.predict, run, PIXELS, env=next(job())).ends()  # the second never comes
    on_both(predict_on_one_host, run, jaxossl.predict(run, PIXELS)["confidence"])
