"""No command costs the user a file, and a finished run's files are not stale."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxossl
from jaxossl.cli import predicting, studies
from jaxossl.data import read_table
from jaxossl.errors import InputError
from jaxossl.review.suggest import suggest
from jaxossl.runs.outputs import writing
from tests.faults.toy import BACKBONE, METHOD
from tests.helpers import shapes

TOY = {"method": METHOD, "backbone": BACKBONE, "steps": 12}


def fit(**sources):
    return jaxossl.fit(**{"labeled": "labeled", "unlabeled": "pool"} | sources, **TOY, out="run")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    for seed, part in enumerate(("labeled", "pool", "fresh")):
        for number, image in enumerate(shapes(np.arange(12) % 3, seed)):
            (root / part / str(number % 3)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., 0]).save(root / part / f"{number % 3}/{number}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        fit()
    return root


@pytest.fixture(autouse=True)
def here(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "here"))


@pytest.mark.parametrize("command", [predicting.predict, predicting.analyze])
def test_a_command_replaces_only_its_own_unedited_table(command):
    out = Path("table.csv")
    command(Path("run"), "pool/0", out)
    command(Path("run"), "pool/1", out)
    own = out.read_text()
    assert "pool/1" in own
    for mine in ("path,label\npool/0/0.png,cat\n", own.replace(",", ",9", 7), own + "\n"):
        out.write_text(mine)
        with pytest.raises(InputError, match="--overwrite"):
            command(Path("run"), "pool/1", out)
        assert out.read_text() == mine
    command(Path("run"), "pool/1", out, overwrite=True)
    assert out.read_text() == own


def test_the_table_of_another_command_is_kept():
    predicting.analyze(Path("run"), "pool/0", Path("table.csv"))
    with pytest.raises(InputError, match="--overwrite"):
        predicting.predict(Path("run"), "pool", Path("table.csv"))
    predicting.suggest(Path("run"), 3, Path("table.csv"), overwrite=True)
    assert read_table("table.csv")["label"] == [""] * 3


def test_a_file_saved_during_the_work_is_kept():
    with pytest.raises(InputError), writing(Path("table.csv"), False, "predict") as partial:
        partial.write_text("ours")
        Path("table.csv").write_text("mine")
    assert Path("table.csv").read_text() == "mine"


@pytest.mark.parametrize(("folder", "name"), [("run", "report.html"), (".", "report.md")])
def test_an_edited_report_is_kept(folder, name):
    studies.report(Path(folder))
    studies.report(Path(folder))
    own = (page := Path(folder, name)).read_text()
    for mine in (own.replace("a", "A", 1), own + "My remarks", "My own report"):
        page.write_text(mine)
        with pytest.raises(InputError, match="--overwrite"):
            studies.report(Path(folder))
        assert page.read_text() == mine
    studies.report(Path(folder), overwrite=True)
    assert page.read_text() == own


def test_a_finished_run_writes_again_what_is_gone(finished):
    for name in ("pool.csv", "report.html"):
        Path("run", name).unlink()
    assert len(fit().pool["path"]) == 12
    for name in ("pool.csv", "report.html", "model.safetensors"):
        assert Path("run", name).read_bytes() == (finished / "run" / name).read_bytes()


def test_a_finished_run_follows_its_pool(finished):
    for old, new in (("pool", "moved"), ("moved", "again")):
        Path(old).rename(new)
        fit(unlabeled=new)
        expected = (finished / "run/pool.csv").read_text().replace("pool/", f"{new}/")
        assert Path("run/pool.csv").read_text() == expected
        assert all(path.startswith(new) for path in suggest(Path("run"), 5, Path())["path"])


def test_an_edited_pool_table_is_never_lost(caplog):
    mine = Path("run/pool.csv").read_text().replace(".png,", ".png,mine", 1)
    Path("run/pool.csv").write_text(mine)
    Path("pool").rename("moved")
    fit(unlabeled="moved")
    assert Path("run/pool.csv").read_text() == mine and "rename it and repeat" in caplog.text
    Path("run/metrics.json").unlink()
    fit(unlabeled="moved")
    assert Path("run/pool-earlier-1.csv").read_text() == mine


def test_the_classes_are_counted_before_a_fault_in_the_long_work(caplog):
    caplog.set_level(logging.INFO, "jaxossl")
    Path("labeled/2/torn.png").write_text("torn")
    Path("labeled/1/clip.mov").touch()
    with pytest.raises(InputError, match=r"torn\.png"):
        fit()
    assert "Classes: 0 (4), 1 (4), 2 (5)." in caplog.text
    assert "Passed over 1 file" in caplog.text and "clip.mov" in caplog.text


def test_evaluate_tells_of_test_images_that_were_trained_on(caplog, capsys):
    assert jaxossl.load("run").evaluate("fresh")["notes"] == [] and "copies" not in caplog.text
    Image.open("labeled/0/0.png").save("fresh/0/copy.bmp")
    for number in (1, 4):
        shutil.copy(f"pool/1/{number}.png", f"fresh/1/copy{number}.png")
    for name in ("labeled", "pool"):
        shutil.rmtree(name)
    predicting.evaluate(Path("run"), "fresh", as_json=True)
    [note] = json.loads(capsys.readouterr().out)["notes"]
    assert "3 test images" in note and "1 among the labeled images and 2 in the pool" in note
    assert note in caplog.text


def test_a_run_tells_of_test_images_that_were_trained_on(caplog):
    data = np.random.default_rng(0).normal(size=(30, 16)), np.arange(30) % 3
    model = jaxossl.fit(data, test=data)
    assert "30 test images" in model.metrics["notes"][0] and "30 test images" in caplog.text
    assert model.evaluate(data) == model.metrics["test"]
