"""Real sweeps, of a few steps each."""

import json
import signal

import jax
import numpy as np
import pytest
import yaml

from jaxossl.cli import studies as commands
from jaxossl.errors import InputError
from jaxossl.runs import pipeline
from jaxossl.runs.record import read_record
from jaxossl.studies.study import read_study
from jaxossl.studies.sweep import sweep
from jaxossl.training.checkpoints import saved_steps
from tests.faults.processes import Process, cli
from tests.faults.toy import BACKBONE, METHOD
from tests.helpers import shapes

STUDY = {
    "config": "paf/mnist",
    "methods": [METHOD],
    "seeds": [0, 1],
    "images": 300,
    "backbone": BACKBONE,
    "protocol.image_size": 8,
    "known_classes": 3,
    "pool_size": 40,
}


def write_data(path, seed=0):
    train, test = np.arange(250) % 5, np.arange(50) % 5
    np.savez(path, x_train=shapes(train, seed), y_train=train, x_test=shapes(test, 9), y_test=test)
    return path


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data.npz")


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(STUDY))
    return tmp_path / "study.yaml"


def test_a_mismatch_that_the_data_cannot_meet_stops_the_sweep_before_it_starts(study, data):
    runs = read_study(study, {"mismatches": [0.3, 1], "pool_size": 120})
    with pytest.raises(InputError, match="unknown"):
        sweep(runs, study.with_name("out"), data)
    assert not study.with_name("out").exists()


def test_a_wrong_index_or_out_is_refused(study, data):
    with pytest.raises(InputError, match="runs are 0 to 1"):
        sweep(read_study(study, {}), study.with_name("out"), data, index=2)
    with pytest.raises(InputError, match="holds something else"):
        sweep(read_study(study, {}), study.parent, data)
    assert {path.name for path in study.parent.iterdir()} == {"study.yaml", "data.npz"}


def test_list_prints_a_line_for_each_index(study, capsys):
    commands.sweep(str(study), listing=True, assignments=["seeds=[4, 2]"])
    assert capsys.readouterr().out == "0\tToy_m0.3_s4\n1\tToy_m0.3_s2\n"


@pytest.mark.slow
def test_a_sweep_outlasts_failures_and_a_stop_and_then_skips_what_is_done(study, data, monkeypatch):
    slip = study.with_name("slip.py")
    slip.write_text(
        "from tests.faults.toy import Toy\nclass Slip(Toy):\n    def begin(self, run): 1 / 0\n"
    )
    diverging = {"method": METHOD, "name": "nan", "nan_from": 1}
    methods = [diverging, f"{slip}:Slip", METHOD, "supervised"]
    study.write_text(yaml.safe_dump(STUDY | {"methods": methods, "seeds": 0, "images": 600}))
    out = study.with_name("out")
    arguments = ["sweep", study, "--data", data, "--out", out]

    process = Process(cli, *arguments, "--index", 2, "--set", "checkpoint_seconds=0")
    process.until(lambda: saved_steps(out / "Toy_m0.3_s0" / "checkpoints")).send(signal.SIGTERM)
    assert "Error: Toy_m0.3_s0: Stopped at step" in process.ends(1)
    assert sorted(path.name for path in out.glob("[!.]*")) == ["Toy_m0.3_s0", "study.json"]
    process = Process(cli, *arguments)
    process.until(lambda: "Training " in process.output).send(signal.SIGTERM)
    assert "Run 2 of 4" not in process.ends(1) and "same command resumes" in process.output

    output = Process(cli, *arguments).ends(1, tracebacks=1)
    assert "Resuming from step" in output
    heading, first, second = output.splitlines()[-3:]
    assert heading.startswith("Error: 2 of 4 runs failed")
    assert first.startswith("  nan_m0.3_s0: 'pool' turned NaN")
    assert second == "  Slip_m0.3_s0: ZeroDivisionError: division by zero"
    toy, supervised = (out / f"{name}_m0.3_s0" for name in ("Toy", "supervised"))
    assert read_record(toy)["run"]["split"] == read_record(supervised)["run"]["split"]
    # The fewest that reach 600 images: 17 steps of 8 and 34 of 14, and 5 of 128.
    assert (read_record(toy)["steps"], read_record(supervised)["steps"]) == (51, 5)

    table = Process(cli, "report", out).ends()
    accuracy = [
        json.loads((f / "metrics.json").read_text())["test"]["accuracy"] for f in (toy, supervised)
    ]
    assert f"{100 * abs(accuracy[0] - accuracy[1]):.1f} |" in table
    assert table.count("Warning") == 2 and table.count("0 of 1") == 2
    (toy / "report.html").unlink()
    Process(cli, "report", toy).ends()
    assert (toy / "report.html").exists()

    good = read_study(study, {"methods": methods[2:]})
    with pytest.raises(InputError, match="other data"):
        sweep(good, out, write_data(data.with_name("other.npz"), seed=1))
    with pytest.raises(InputError, match="images=600, but this command has 700"):
        sweep(read_study(study, {"images": 700}), out, data)
    loads, open_split = [], pipeline.open_split
    monkeypatch.setattr(
        pipeline, "open_split", lambda *a, **k: loads.append(1) or open_split(*a, **k)
    )
    monkeypatch.setattr(pipeline, "make_plan", None)
    sweep(good, out, data)
    assert len(loads) == 1


def sweep_and_watch(study, data):
    """Before each run, note the programs compiled and what is still in memory."""
    cache, seen, run = study.with_name("programs"), [], pipeline.run
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    def watched(*arguments, **options):
        client = jax.devices()[0].client
        seen.append(
            (len(list(cache.glob("*"))), len(jax.live_arrays()), len(client.live_executables()))
        )
        return run(*arguments, **options)

    pipeline.run = watched
    sweep(read_study(study, {"mismatches": [0.3, 0.6]}), study.with_name("out"), data)
    _, *later = seen
    assert later[0][0] >= 5 and later == [later[0]] * 3, seen
    assert later[0][1:] == (0, 0), seen


@pytest.mark.slow
def test_other_seeds_and_mismatches_compile_nothing_and_leave_nothing_in_memory(study, data):
    Process(sweep_and_watch, study, data).ends()
