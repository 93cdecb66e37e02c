"""Runs on wide and on deep images, from files to a stored model's predictions."""

import numpy as np
import pytest
import yaml
from PIL import Image

import jaxossl
from jaxossl.data import ImageFormat, user_split
from jaxossl.runs import pipeline
from jaxossl.runs.config import Config, resolve
from jaxossl.runs.inputs import load_inputs
from tests.pretrained.tiny import write_dinov2

LABELS = np.arange(30) % 3
QUICK = {"method": "supervised", "backbone": "small-8", "steps": 40, "mirror": False}


def shapes(seed):
    """A level bar, an upright bar or a block, on noise."""
    stack = np.random.default_rng(seed).integers(0, 50, (len(LABELS), 8, 8), np.uint8)
    for image, label in zip(stack, LABELS, strict=True):
        image[[np.s_[3:5, :], np.s_[:, 3:5], np.s_[2:6, 2:6]][label]] += 200
    return stack


def folder(path, stack):
    for number, (image, label) in enumerate(zip(stack, LABELS, strict=True)):
        (path / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path / str(label) / f"{number}.tif")
    return path


@pytest.fixture
def backbone(tmp_path):
    write_dinov2(tmp_path / "backbone")
    return {"backbone": str(tmp_path / "backbone"), "image_size": 12}


@pytest.mark.parametrize("route", ["frozen", pytest.param("scratch", marks=pytest.mark.slow)])
def test_thermal_counts_are_learned_and_their_scale_is_stored(route, backbone, tmp_path):
    labeled, test = (folder(tmp_path / str(n), shapes(n) + np.uint16(6900)) for n in (0, 1))
    options = backbone if route == "frozen" else QUICK | {"turns": "none"}
    jaxossl.fit(labeled, out=tmp_path / "run", **options)
    model = jaxossl.load(tmp_path / "run")
    assert model.evaluate(test)["accuracy"] > 0.9
    for other_scale in (shapes(1), shapes(1) * np.uint16(257), shapes(1) / 255):
        with pytest.raises(jaxossl.InputError, match="the model takes values from 6"):
            model.predict(other_scale)


def test_a_subject_at_the_end_of_a_wide_photo_decides(backbone):
    def photos(seed):
        stack = np.random.default_rng(seed).integers(110, 140, (len(LABELS), 16, 64, 3), np.uint8)
        stack[:, :, :16] = 255 * np.eye(3, dtype=np.uint8)[LABELS][:, None, None]
        return stack, LABELS

    assert jaxossl.fit(photos(0), **backbone).evaluate(photos(1))["accuracy"] == 1


def test_a_protocol_keeps_the_publishers_crop(backbone):
    protocol = resolve("paf/mnist", {}).protocol
    config = Config(protocol=protocol, frozen=False, **backbone)
    inputs = load_inputs(config, user_split((shapes(0), LABELS)))
    assert inputs.format == ImageFormat(12, 3, crop=0.875)


@pytest.mark.slow
def test_an_older_run_resumes_with_the_pixels_it_was_begun_with(tmp_path, monkeypatch):
    labeled, run = (shapes(0) * np.uint16(100), LABELS), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "load_inputs", lambda *given: load_inputs(*given[:2], False))
        jaxossl.fit(labeled, out=run, **QUICK)
    record = yaml.safe_load((run / "config.yaml").read_text())
    del record["run"]["adaptive_pixels"]
    (run / "config.yaml").write_text(yaml.safe_dump(record))
    (run / "metrics.json").unlink()
    assert jaxossl.fit(labeled, out=run, **QUICK).format == ImageFormat(8, 1)


def test_files_bytes_and_pillow_images_give_the_same_scores(backbone, tmp_path):
    labeled = folder(tmp_path / "labeled", shapes(0) * np.uint16(9))
    # The report shows this one too.
    Image.fromarray(shapes(1)[0] * np.uint16(9)).save(file := labeled / "0/x.png", exif=b"broken")
    model = jaxossl.fit(labeled, labeled, out=tmp_path / "run", **backbone)
    with Image.open(file) as image:
        scores = model.predict([file, file.read_bytes(), image])["unknown_score"]
    np.testing.assert_allclose(scores, scores[0], rtol=1e-5)


def test_a_missing_file_in_a_list_gets_an_empty_row(backbone, tmp_path):
    model = jaxossl.fit(labeled := folder(tmp_path / "labeled", shapes(0)), **backbone)
    files = [labeled / "0/0.tif", tmp_path / "gone.png"]
    assert model.predict(files)["label"].tolist() == ["0", ""]
    assert np.isnan(model.predict_proba(files)).all(axis=1).tolist() == [False, True]
    with pytest.raises(jaxossl.InputError, match="does not exist"):
        model.predict(files[1])


def test_an_older_run_resumes_with_its_levels_and_class_names(backbone, tmp_path, monkeypatch):
    labeled, run = ((shapes(0) > 127).astype(int), np.float32(LABELS + 0.1)), tmp_path / "run"
    long = tuple(map(str, labeled[1][:3].tolist()))
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "load_inputs", lambda *given: load_inputs(*given[:3], False))
        patch.setattr(pipeline, "user_split", lambda *given, known: user_split(*given, known=long))
        jaxossl.fit(labeled, out=run, **backbone)
    record = yaml.safe_load((run / "config.yaml").read_text())
    del record["run"]["stretched_pixels"]
    (run / "config.yaml").write_text(yaml.safe_dump(record))
    (run / "metrics.json").unlink()
    resumed, new = jaxossl.fit(labeled, out=run, **backbone), jaxossl.fit(labeled, **backbone)
    assert (resumed.format.levels, resumed.classes) == ((0, 255), long)
    assert (new.format.levels, new.classes) == ((0, 1.125), ("0.1", "1.1", "2.1"))
