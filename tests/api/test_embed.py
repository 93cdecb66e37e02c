"""`jaxossl.embed`, and the file of `jaxossl embed`."""

from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jaxossl
from jaxossl.cli.training import embed
from jaxossl.errors import InputError
from jaxossl.models.pretrained import load_pretrained
from tests.helpers import run_cli, shapes
from tests.pretrained.tiny import WIDTH, write_dinov2

SIDE = 12
LABELS = np.arange(3).repeat(4)
PIXELS = shapes(LABELS, side=SIDE).repeat(3, axis=-1)
NAMES = ["cat", "dog", "émeu"]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    write_dinov2(folder)
    preprocessing = '{"size": 12, "image_mean": [0.5, 0.5, 0.5], "image_std": [0.2, 0.2, 0.2]}'
    (folder / "preprocessor_config.json").write_text(preprocessing)
    return {"backbone": str(folder)}


@pytest.fixture(scope="module")
def expected(options):
    """The backbone alone, on pixels that are scaled by hand."""
    pretrained = load_pretrained(options["backbone"])
    scaled = np.float32((PIXELS / 255 - 0.5) / 0.2)
    return np.asarray(jax.jit(pretrained.backbone.apply)(pretrained.variables, scaled))


@pytest.fixture
def photos(tmp_path):
    for row, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (tmp_path / "photos" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / NAMES[label] / f"{row:02}.png")
    return tmp_path / "photos"


def test_each_image_gets_its_row_also_a_repeated_one(options, expected, photos):
    rows = [3, 0, 3, 11]
    np.testing.assert_allclose(jaxossl.embed(PIXELS[rows], **options), expected[rows], atol=1e-4)
    found = jaxossl.embed(photos, **options)
    assert found.shape == (12, WIDTH) and found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert abs(jaxossl.embed(photos, **options, image_size=8) - found).max() > 1e-2


def test_an_unreadable_image_is_an_error_in_python_and_listed_in_a_file(
    options, expected, photos, caplog
):
    (torn := photos / "dog" / "00 torn.png").write_bytes(b"not a picture")
    with pytest.raises(InputError, match=r"torn\.png.*rows would not match"):
        jaxossl.embed(photos, **options)

    embed(str(photos), out := photos.with_name("photos.npz"), **options)
    file = np.load(out)
    assert file["skipped"].tolist() == [str(torn)] and "torn.png" in caplog.text
    assert [int(Path(path).stem) for path in file["paths"]] == list(range(12))
    assert file["labels"].tolist() == [NAMES[label] for label in LABELS]
    np.testing.assert_allclose(file["embeddings"], expected, atol=1e-4)


def test_a_run_on_the_files_is_the_frozen_run_on_the_images(options, photos, tmp_path):
    np.savez(tmp_path / "pixels.npz", images=shapes(np.arange(40) % 5, 2, SIDE))
    embed(str(photos), labeled := tmp_path / "labeled.npz", **options)
    embed(str(tmp_path / "pixels.npz"), pool := tmp_path / "pool.npz", **options)
    assert "labels" not in np.load(pool)
    on_files = jaxossl.fit(labeled, pool)
    on_images = jaxossl.fit(photos, tmp_path / "pixels.npz", frozen=True, **options)
    assert on_files.classes == tuple(NAMES)
    np.testing.assert_equal(on_files.pool, on_images.pool)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backbone": "small"}, "not a pretrained backbone"),
        ({"image_size": 0}, "image_size is 0"),
        ({"images": "absent"}, "absent does not exist"),
        ({"images": "empty"}, "no images to embed"),
        ({"images": "torn.png"}, r"no readable image.*torn\.png"),
        ({"images": "mine.npz"}, "embeddings already"),
        ({"out": Path("mine.npz")}, "exists"),
        ({"out": Path("new.csv")}, r"name of an \.npz"),
        ({"out": Path("absent/new.npz")}, "existing folder"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(change, message, options, photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    Path("empty").mkdir()
    Path("torn.png").write_bytes(b"not a picture")
    np.savez("mine.npz", embeddings=np.ones((2, 3)))
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    with pytest.raises(InputError, match=message):
        embed(**{"images": "photos", "out": Path("new.npz"), **options} | change)
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


@pytest.mark.slow
def test_the_command_takes_its_options(options, photos, tmp_path):
    out, backbone = tmp_path / "small.npz", options["backbone"]
    done = run_cli("embed", photos, "--out", out, "--backbone", backbone, "--image-size", 8)
    assert done.returncode == 0 and "12 embeddings of width 8" in done.stderr, done.stderr
    expected = jaxossl.embed(photos, **options, image_size=8)
    np.testing.assert_array_equal(np.load(out)["embeddings"], expected)
