"""The commands that use a stored model, on a run with random weights."""

import os

import numpy as np
import pytest
from PIL import Image

import jaxossl
from jaxossl.cli import predicting
from jaxossl.errors import InputError
from jaxossl.models.small import SmallNet
from jaxossl.paths import cache_folder
from tests.exchange import made
from tests.helpers import run_cli


@pytest.fixture
def run(tmp_path):
    return made.run_folder(tmp_path / "run", made.predictor(SmallNet(2)))


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.fromarray(made.pixels(1)[0]).save(tmp_path / "photos/good.png")
    return tmp_path / "photos"


def test_every_input_gets_a_row_and_a_damaged_one_an_empty_label(run, photos, caplog):
    good, torn = str(photos / "good.png"), str(photos / "torn.png")
    (photos / "torn.png").write_bytes(b"no picture")
    alone, found = jaxossl.predict(run, good), jaxossl.predict(run, [torn, good, torn, good])
    assert found["path"].tolist() == [torn, good, torn, good]
    assert found["label"].tolist() == ["", alone["label"][0]] * 2
    for name in ("confidence", "unknown_score"):
        np.testing.assert_allclose(found[name], [np.nan, alone[name][0]] * 2, atol=1e-5)
    assert found["is_unknown"][::2].all() and "torn.png (damaged" in caplog.text
    assert jaxossl.predict(run, [torn])["label"].tolist() == [""]
    assert {name: len(cells) for name, cells in jaxossl.predict(run, []).items()} == dict.fromkeys(
        found, 0
    )
    predicting.predict(run, str(photos), out := run.with_name("table.csv"))
    assert out.read_text().splitlines()[2].startswith(f"{torn},,,,true")
    with pytest.raises(InputError, match="no readable image"):
        predicting.predict(run, torn)


@pytest.mark.parametrize("name", ["model.safetensors", "config.yaml", "pool.csv"])
def test_a_table_never_replaces_a_file_of_the_run(run, photos, name):
    (run / "pool.csv").touch()
    before = (run / name).read_bytes()
    with pytest.raises(InputError, match="a file of the run"):
        predicting.predict(run, str(photos), run / name)
    assert (run / name).read_bytes() == before


def test_an_earlier_table_is_replaced_but_a_pipe_is_not(run, photos):
    (run / "predictions.csv").touch()
    predicting.predict(run, str(photos), run / "predictions.csv")
    assert "good.png" in (run / "predictions.csv").read_text()
    os.mkfifo(pipe := photos.with_name("pipe"))
    with pytest.raises(InputError, match="Leave out --out"):
        predicting.predict(run, str(photos), pipe)
    assert pipe.is_fifo()


def test_a_file_name_that_is_not_unicode_is_printed_in_escapes(run, photos):
    (photos / "good.png").rename(photos / os.fsdecode(b"caf\xe9.png"))
    done = run_cli("predict", run, photos, env={"PYTHONIOENCODING": "utf-8"})
    assert done.returncode == 0 and r"caf\udce9.png" in done.stdout, done.stderr


def test_analyze_says_that_a_run_on_embeddings_has_no_pixels(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(8, 5))
    jaxossl.fit((vectors, np.arange(8) % 2), out=tmp_path / "run")
    np.savez(tmp_path / "new.npz", embeddings=vectors)
    with pytest.raises(InputError, match="takes embeddings"):
        predicting.analyze(tmp_path / "run", str(tmp_path / "new.npz"))


def test_a_cache_that_cannot_be_made_names_its_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXOSSL_CACHE", str(tmp_path / "file"))
    with pytest.raises(InputError, match="Set JAXOSSL_CACHE"):
        cache_folder("compiled")
