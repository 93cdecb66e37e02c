"""Labels as people have them: with copies, in uneven numbers, and from another source."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

import jaxossl
from jaxossl.calibration import other_source
from jaxossl.calibration.near_copies import TIGHT_NOTE, copy_groups
from jaxossl.frozen import fit_frozen
from jaxossl.runs.config import resolve
from jaxossl.runs.inputs import load_inputs
from jaxossl.runs.pipeline import open_split
from jaxossl.runs.plan import make_plan
from jaxossl.vectors import unit

CENTRES = np.random.default_rng(0).normal(size=(7, 48))
SHIFT = 1.5 * np.random.default_rng(1).normal(size=48)
LABELS, POOL, TEST = np.arange(32) % 4, np.arange(300) % 6, np.arange(600) % 4


def draw(rng, classes, noise=1.2):
    return (CENTRES[classes] + noise * rng.normal(size=(len(classes), 48))).astype("f4")


def rejected(fit, test):
    return (fit.apply(test)[1] > fit.cutoff.threshold).mean()


def video(rng, starts, frames):
    """Each frame is near the one before, and the last is far from the first."""
    steps = 0.2 * rng.normal(size=(len(starts), frames, 48))
    return (starts[:, None] + steps.cumsum(axis=1)).reshape(-1, 48).astype("f4")


@pytest.mark.parametrize("frames", [1, 3, 40])
@pytest.mark.parametrize("pool", [0, 300])
def test_the_frames_of_each_video_are_one_group(frames, pool):
    rng = np.random.default_rng(0)
    labeled = unit(video(rng, draw(rng, LABELS), frames))
    groups = copy_groups(labeled, LABELS.repeat(frames), unit(draw(rng, POOL[:pool])))
    videos = np.arange(32).repeat(frames)
    assert len(set(zip(videos, groups, strict=True))) == 32  # no video is split
    assert len(set(groups)) >= 30  # two may look alike by chance


@pytest.mark.parametrize("pool", [0, 300])
def test_near_copies_among_the_labels_do_not_move_the_cutoff(pool):
    rates = []
    for rng in map(np.random.default_rng, range(6)):
        labeled = video(rng, draw(rng, LABELS), 4)
        fit = fit_frozen(labeled, LABELS.repeat(4), draw(rng, POOL[:pool]))
        rates.append(rejected(fit, draw(rng, TEST)))
        assert 29 <= fit.held_out_count <= 32
    assert 0.01 < np.mean(rates) < 0.08


def test_a_class_with_few_labels_is_kept_and_a_single_label_is_named():
    rates, labels = [], np.repeat(range(4), [3, 30, 30, 30])
    for rng in map(np.random.default_rng, range(6)):
        fit = fit_frozen(draw(rng, labels), labels, draw(rng, np.r_[POOL, [0] * 100]))
        rates.append(rejected(fit, draw(rng, [0] * 200)))
    assert np.mean(rates) < 0.15
    names = np.array(["okapi", "cat", "dog", "hen"])[labels[2:]]
    assert "okapi" in jaxossl.fit((draw(rng, labels[2:]), names)).metrics["notes"][0]


@pytest.mark.parametrize("from_pool", [0, 2])
def test_labels_from_another_source_are_told_and_do_not_reject_the_pool(from_pool):
    rates, more = [], np.arange(4 * from_pool) % 4
    advice = "rests on the" if from_pool else "Label two or more images of each class"
    for rng in map(np.random.default_rng, range(5)):
        labeled = np.r_[draw(rng, LABELS) + SHIFT, draw(rng, more)]
        fit = fit_frozen(labeled, np.r_[LABELS, more], draw(rng, POOL))
        assert len(fit.notes) == 1 and advice in fit.notes[0]
        rates.append([rejected(fit, draw(rng, classes)) for classes in (TEST, TEST % 2 + 4)])
    known, unknown = np.mean(rates, axis=0)
    assert known < 0.15 and unknown > 0.6


def test_unknown_classes_are_not_taken_for_another_source():
    for rng in map(np.random.default_rng, range(30)):
        labeled, pool = (
            unit(draw(rng, LABELS)),
            unit(draw(rng, rng.permutation([*POOL, *[6] * 600]))),
        )
        assert other_source.compare_sources(labeled, LABELS, np.arange(32), pool).notes == ()


def pictures(rng, classes):
    return (
        np.uint8(128 + 25 * draw(rng, classes).clip(-5, 5))
        .reshape(-1, 4, 4, 3)
        .repeat(2, 1)
        .repeat(2, 2)
    )


def training_of(labeled, labels, pool):
    config = resolve(None, {"backbone": "small-8", "steps": 30, "mirror": False})
    split = open_split(config, labeled=(labeled, labels), unlabeled=pool)
    return make_plan(config, load_inputs(config, split), 0).training


def test_from_pixels_no_copy_of_a_held_out_label_is_trained_on():
    rng = np.random.default_rng(0)
    originals = np.arange(32).repeat(5)
    labeled = pictures(rng, LABELS)[originals] + rng.integers(2, size=(160, 8, 8, 3), dtype="u1")
    task = training_of(labeled, LABELS[originals], pictures(rng, POOL)).task
    assert sorted(task.held_out_labels) == [0, 1, 2, 3]
    assert not set(originals[task.held_out]) & set(originals[task.labeled])
    assert len(task.labeled) == 140 and task.hidden_copies == len(task.held_out_copies) == 16


def test_from_pixels_the_labels_like_the_pool_are_held_out():
    rng = np.random.default_rng(0)
    tinted = np.uint8(pictures(rng, LABELS) * [1, 0.7, 0.5])
    labeled, labels = np.r_[tinted, pictures(rng, LABELS[:8])], np.r_[LABELS, LABELS[:8]]
    training = training_of(labeled, labels, pictures(rng, POOL))
    assert len(training.task.held_out) == 4 and (training.task.held_out >= 32).all()
    assert "another source" in training.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "labels", "seeds"), [("clothing", 10, 30), ("steel", 5, 60), ("caltech101", 5, 2)]
)
def test_on_real_photos(real_data, monkeypatch, name, labels, seeds):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from decisions import load, means, run

    collection = load(real_data / "embeddings" / f"{name}.npz")
    mean = means([run(collection, "As it comes", labels, seed) for seed in range(seeds)])
    assert mean["rejected"] <= 8 and mean["of_ideal"] >= 85 and mean["share_error"] <= 10
    assert mean["right_if_sure"] >= 96 and abs(mean["held_out"] - mean["accuracy"]) <= 3
    assert mean["accuracy"] > mean["labels_alone"]


def test_labels_are_not_moved_onto_a_pool_of_unknown_classes():
    rng = np.random.default_rng(0)
    labeled = unit(draw(rng, LABELS) + SHIFT)
    for classes, expected in [(POOL, True), (POOL % 3 + 4, False)]:
        pool = unit(draw(rng, classes))
        moved = other_source.moved_to_pool(labeled, pool)
        assert other_source.pool_holds_classes(moved, LABELS, pool) == expected


def test_one_video_a_class_counts_as_one_label():
    rng, labels = np.random.default_rng(0), np.repeat(range(4), 15)
    frames = draw(rng, range(4))[labels] + 0.45 * rng.normal(size=(60, 48)).astype("f4")
    fit = fit_frozen(frames, labels, draw(rng, POOL))
    assert fit.held_out_count == 0 and rejected(fit, draw(rng, TEST)) < 0.15
    assert fit_frozen(frames, labels, frames[:0]).notes == (TIGHT_NOTE,)


def test_with_one_label_a_class_and_no_pool_no_image_is_promised():
    rng = np.random.default_rng(0)
    fit = fit_frozen(draw(rng, range(4)), np.arange(4), np.zeros((0, 48)))
    assert fit.calibration.p_correct(*fit.apply(draw(rng, POOL))).max() < 0.7


def test_a_pool_that_one_class_dominates_is_no_other_source():
    for rng in map(np.random.default_rng, range(5)):
        pool = draw(rng, rng.permutation([*[0] * 300, *LABELS]))
        assert fit_frozen(draw(rng, LABELS), LABELS, pool).notes == ()


def test_from_pixels_distinct_digits_are_no_copies():
    data = load_digits()
    images = np.uint8(data.images * 255 / 16)
    training = training_of(images[:1000], data.target[:1000], images[1000:])
    assert training.task.hidden_copies < 10 and training.notes == ()
