"""The choice between a frozen backbone and a network trained from scratch."""

import contextlib
import os
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import yaml
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.preprocessing import normalize

import jaxossl
from jaxossl import hosts
from jaxossl.data import ImageFormat, open_source, user_split
from jaxossl.errors import InputError
from jaxossl.models.pretrained import DEFAULT_BACKBONE, load_pretrained
from jaxossl.models.resizing import resized
from jaxossl.runs import pipeline, probes, trial
from jaxossl.runs.backbone import choose_backbone
from jaxossl.runs.config import resolve
from tests.devices.test_hosts import on_both
from tests.helpers import open_set, shapes
from tests.pretrained.tiny import write_dinov2

FOR_FROZEN = probes.Evidence(30, 0.9, 0.3, 0.8, False), 1.0
FOR_SCRATCH = probes.Evidence(30, 0.5, 0.9, 0.2, True), 1.0


def digits(per_class, side=32, seed=0):
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    rows = np.concatenate([order[labels[order] == k][:per_class] for k in range(6)])
    small = np.uint8(images[rows].reshape(-1, 8, 8) * 255 / 16)
    scaled = [Image.fromarray(image).resize((side, side)).convert("RGB") for image in small]
    return np.stack(scaled), labels[rows]


def photos(per_class, side=32):
    """Random squares of two photos, which are the classes."""
    rng, wholes = np.random.default_rng(0), load_sample_images().images
    corners = rng.integers(0, 250, (2, per_class, 2))
    squares = [
        Image.fromarray(whole[top : top + 160, 100 + left : 260 + left]).resize((side, side))
        for whole, its_corners in zip(wholes, corners, strict=True)
        for top, left in its_corners
    ]
    return np.stack(squares), np.arange(2).repeat(per_class)


def choose(data=None, **settings):
    return choose_backbone(resolve(None, settings), user_split(**data or open_set()))


def cut_off_the_hub(monkeypatch):
    def unreachable(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cut_off_the_hub(monkeypatch)


def write_stand_in(folder):
    """A folder of the default backbone's name is read in place of the download."""
    (folder / "facebook").mkdir()
    write_dinov2(folder / DEFAULT_BACKBONE)


@pytest.fixture
def stand_in(offline, tmp_path):
    write_stand_in(tmp_path)


def test_leave_one_out_is_that_of_scikit_learn():
    rng, labels = np.random.default_rng(0), np.arange(40) % 4
    x = normalize(rng.normal(size=(40, 6)) + np.eye(6)[labels])
    model = KernelRidge(alpha=probes.RIDGE, kernel="rbf", gamma=1)
    expected = cross_val_predict(model, x, np.eye(4)[labels], cv=LeaveOneOut()).argmax(1) == labels
    assert 0.3 < expected.mean() < 0.9
    np.testing.assert_array_equal(probes.leave_one_out(x @ x.T, labels), expected)


def test_the_histograms_find_an_edges_orientation_whichever_side_is_bright():
    down, right = np.mgrid[:32, :32]
    ramps = np.uint8([8 * right, 4 * (right + down), 8 * down, 4 * (31 - right + down)])[..., None]
    histograms = probes.gradient_histograms(ramps)
    assert histograms.reshape(4, -1, 8).sum(axis=1).argmax(axis=1).tolist() == [0, 2, 4, 6]
    np.testing.assert_allclose(probes.gradient_histograms(255 - ramps), histograms, atol=1e-3)


def test_digits_are_line_art_and_photos_and_views_of_one_object_are_not():
    images = digits(5)[0]
    assert probes.is_line_art(images) and probes.is_line_art(255 - images)
    assert not probes.is_line_art(photos(15)[0])
    assert not probes.is_line_art(shapes([0] * 30, side=32))
    assert not probes.is_line_art(np.zeros_like(images))


@pytest.mark.parametrize("spread", [0.1, 0.8])
def test_with_many_labels_the_better_probe_wins_whatever_the_spread(spread):
    rng, (images, labels) = np.random.default_rng(0), digits(40)
    noise = rng.normal(size=(len(labels), 50))

    def evidence(features, images):
        features = normalize(features - features.mean(axis=0)) * np.sqrt(spread)
        return probes.weigh(np.c_[features, [np.sqrt(1 - spread)] * len(labels)], images, labels)

    for_pixels = evidence(noise, images)
    assert for_pixels.spread == pytest.approx(spread, abs=0.01)
    assert not for_pixels.favours_frozen()
    assert evidence(noise + 5 * np.eye(50)[labels], rng.permutation(images)).favours_frozen()


def test_near_copies_do_not_pass_for_accuracy():
    rng, labels = np.random.default_rng(0), np.arange(4).repeat(50)
    images = rng.integers(0, 250, (40, 32, 32, 3)).repeat(5, axis=0)
    images = np.uint8(images + rng.integers(0, 5, images.shape))
    features = rng.normal(size=(40, 50)).repeat(5, axis=0) + rng.normal(0, 0.1, (200, 50))
    evidence = probes.weigh(features, images, labels)
    assert evidence.tested == 40
    assert max(evidence.frozen_accuracy, evidence.pixel_accuracy) < 0.5


@pytest.mark.parametrize(
    ("spread", "line_art", "frozen"), [(0.2, True, False), (0.2, False, True), (0.5, True, True)]
)
def test_with_one_label_a_class_the_kind_of_image_decides(spread, line_art, frozen):
    assert probes.Evidence(0, 0, 0, spread, line_art).favours_frozen() == frozen


def test_labels_beyond_the_sample_speak_for_a_new_network():
    close = probes.Evidence(300, 0.85, 0.85, 0.45, False)
    assert close.favours_frozen(1.0) and not close.favours_frozen(0.01)
    assert FOR_FROZEN[0].favours_frozen(0.001)


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("per_class", [1, 3])
def test_the_trial_is_told_and_ignores_the_test_set_and_a_damaged_pool_image(per_class, tmp_path):
    (pool := tmp_path / "pool").mkdir()
    (pool / "torn.png").write_bytes(b"torn")
    Image.fromarray(digits(1, seed=1)[0][0]).save(pool / "whole.png")
    data = {"labeled": digits(per_class), "unlabeled": pool}
    (note,) = choose(data).notes
    assert ("a probe got" if per_class > 1 else "No class has two") in note
    assert choose(data | {"test": digits(4, seed=2)}).notes == (note,)


def test_the_sample_is_small_and_even():
    labels = np.r_[[0] * 5000, [1] * 1000, [2] * 4]
    rows = trial._even_sample(labels, np.random.default_rng(0))
    assert np.bincount(labels[np.unique(rows)]).tolist() == [148, 148, 4]
    labels = np.arange(500).repeat(5)
    assert set(np.bincount(labels[trial._even_sample(labels, np.random.default_rng(0))])) == {5}


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("side", "pool", "settings", "evidence", "expected"),
    [
        (32, 100, {}, FOR_FROZEN, (DEFAULT_BACKBONE, 140)),
        (8, 7000, {}, FOR_FROZEN, (DEFAULT_BACKBONE, 98)),
        (8, 2000, {"minutes": 1}, FOR_FROZEN, (DEFAULT_BACKBONE, 98)),
        (32, 100, {}, FOR_SCRATCH, ("small", 32)),
        (128, 10, {"steps": 50}, FOR_FROZEN, (DEFAULT_BACKBONE, None)),
        (128, 10, {}, FOR_SCRATCH, ("small", 64)),
    ],
)
def test_the_evidence_decides_at_any_size(side, pool, settings, evidence, expected, monkeypatch):
    monkeypatch.setattr(trial, "gather_evidence", lambda *arguments: evidence)
    data = {"labeled": digits(2, side), "unlabeled": np.zeros((pool, side, side, 3), np.uint8)}
    chosen = choose(data, **settings)
    assert (chosen.name, chosen.image_size) == expected
    assert chosen.frozen == ("Chose a frozen" in chosen.notes[0]) == (evidence is FOR_FROZEN)


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 50},
        {"images": 5000},
        {"mirror": False},
        {"threshold": 0.5},
        {"frozen": False},
        {"image_size": 8},
        {"method": "paf"},
    ],
)
def test_a_request_for_a_network_asks_for_no_download(settings):
    chosen = choose(**settings)
    assert (chosen.name, chosen.frozen, chosen.notes) == ("small", False, ())


@pytest.mark.usefixtures("offline")
def test_without_the_hub_or_the_time_small_images_train_from_scratch_and_say_so():
    for settings, reason in (({}, "could not be fetched"), ({"minutes": 0.01}, "--minutes 1 ")):
        chosen = choose(**settings)
        assert (chosen.name, chosen.frozen) == ("small", False)
        assert f"misses a frozen {DEFAULT_BACKBONE}" in chosen.notes[0]
        assert reason in chosen.notes[0]
    with pytest.raises(InputError, match="could not be fetched"):
        choose({"labeled": digits(2, 128)})


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("first", [FOR_FROZEN, FOR_SCRATCH])
def test_a_stopped_run_keeps_its_choice(first, monkeypatch):
    answers, backbones = [first], []

    def stop(plan, out):
        backbones.append(
            (plan.inputs.backbone.notes, plan.inputs.backbone.name, plan.inputs.format)
        )
        raise KeyboardInterrupt

    monkeypatch.setattr(trial, "gather_evidence", lambda *arguments: answers.pop())
    monkeypatch.setattr(pipeline, "_carry_out", stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            jaxossl.fit(open_set(labels_per_class=2)["labeled"], out="run")
    assert backbones[0] == backbones[1]
    assert yaml.safe_load(Path("run/config.yaml").read_bytes())["frozen"] == (first is FOR_FROZEN)


@pytest.mark.parametrize("format", [ImageFormat(98, 3, pad=True), ImageFormat(12, 1)])
def test_resizing_in_jax_is_that_of_pillow(format):
    images = photos(2)[0]
    expected = open_source(images, labeled=False).load(format).images / 255
    np.testing.assert_allclose(resized(images / np.float32(255), format), expected, atol=0.05)


@pytest.mark.usefixtures("stand_in")
def test_a_frozen_model_tells_why_and_takes_arrays_of_the_images_own_shape(monkeypatch):
    monkeypatch.setattr(trial, "gather_evidence", lambda *arguments: FOR_FROZEN)
    monkeypatch.setattr("jaxossl.runs.backbone.ACCURATE_SIZE", 16)
    images, labels = open_set()["labeled"]
    model, x = jaxossl.fit((images, labels)), images[:3] / np.float32(255)
    assert model.input_shape == (16, 16, 3) and "Chose a frozen" in model.metrics["notes"][0]
    expected = model.score(model.read(open_source(images[:3], labeled=False))).features
    np.testing.assert_allclose(model.features(x), expected, atol=0.02)
    assert jax.vmap(jax.jacrev(model.logits))(x).shape == (3, 3, 8, 8, 1)


def choose_on_a_host(folders):
    hosts.connect()
    cut_off_the_hub(pytest.MonkeyPatch())
    for own in folders:
        with contextlib.chdir(own[int(os.environ[hosts.RANK])]):
            print("Chosen:", choose({"labeled": digits(3)}))


@pytest.mark.slow
def test_hosts_agree_also_if_only_one_has_the_backbone(tmp_path):
    (has := tmp_path / "has").mkdir()
    write_stand_in(has)
    outputs = on_both(choose_on_a_host, [(has, has), (has, tmp_path)])
    first, second = ([x for x in text.splitlines() if x.startswith("Chosen")] for text in outputs)
    assert first == second
    assert "a probe got" in first[0] and "misses a frozen" in first[1]


@pytest.mark.slow
@pytest.mark.parametrize("per_class", [2, 10])
@pytest.mark.parametrize("side", [32, 128])
def test_dinov2_is_taken_for_photos_and_not_for_digits(side, per_class):
    try:
        load_pretrained(DEFAULT_BACKBONE)
    except InputError:
        pytest.skip("needs DINOv2 from Hugging Face")
    assert choose({"labeled": photos(per_class, side)}).frozen
    assert not choose({"labeled": digits(per_class, side)}).frozen
