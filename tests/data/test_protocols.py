import collections
import dataclasses
import importlib.resources
import json

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from jaxossl.data import ImageFormat, Protocol, decoding, protocol_split, save_split
from jaxossl.data.sampling import pool_counts
from jaxossl.errors import InputError

CONFIGS = importlib.resources.files("jaxossl") / "configs"
CIFAR = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
ANIMALS = tuple(CIFAR[2:8])
FORMAT = ImageFormat(2, 1)
SMALL = Protocol(known_classes=6, labels_per_class=3, pool_size=100, mismatch=0.3)


def shipped(name, **changes):
    return Protocol(**yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())["protocol"] | changes)


def write_npz(path, classes=10, each=40, order=slice(None), **extra):
    """The four pixels of an image spell its number, and its class is that modulo `classes`."""
    numbers = np.arange(classes * (each + 1), dtype="<u4")
    x, y = numbers.view(np.uint8).reshape(-1, 2, 2, 1), numbers % classes
    train = {"x_train": x[classes:][order], "y_train": y[classes:][order]}
    np.savez(path, **train, x_test=x[:classes], y_test=y[:classes], **extra)
    return path


def numbers(source):
    return source.load(FORMAT).images.reshape(-1, 4).view("<u4").ravel().tolist()


def counts(split):
    unknown = int((~np.isin(split.pool_truth, split.classes)).sum())
    return len(split.classes), len(split.labeled), len(split.pool) - unknown, unknown


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_npz(tmp_path_factory.mktemp("protocol") / "data.npz")


@pytest.mark.parametrize(
    ("name", "classes", "each", "expected"),
    [
        ("paf/mnist", 10, 6000, (6, 60, 21_000, 9000)),
        ("paf/cifar10", 10, 5000, (6, 2400, 14_000, 6000)),
        ("paf/cifar100", 100, 500, (50, 5000, 14_000, 6000)),
        ("paf/tiny-imagenet", 200, 500, (100, 10_000, 28_000, 12_000)),
        ("paf/cub200", 200, 30, (100, 1000, 2000, 858)),
        *((f"paf/cifar10-{other}", 10, 5000, (10, 4000, 46_000, 10_000))
          for other in ("lsun", "tiny-imagenet", "gaussian", "uniform")),
        ("wad/cifar10", 10, 5000, (2, 800, 9200, 13_800)),
        ("wad/cifar100", 100, 500, (20, 800, 9200, 13_800)),
        ("wad/cifar100-superclasses", 100, 500, (20, 800, 9200, 13_800)),
        ("wad/tiny-imagenet", 200, 500, (20, 800, 9200, 13_800)),
        ("wad/cross-dataset", 10, 5000, (6, 2400, 27_600, 41_400)),
        ("wad/mnist", 10, 6000, (6, 60, 7000, 3000)),
        ("openmatch/cifar10", 10, 5000, (6, 300, 29_700, 20_000)),
        ("openmatch/cifar100-55", 100, 500, (55, 2750, 24_750, 22_500)),
        ("openmatch/cifar100-80", 100, 500, (80, 4000, 36_000, 10_000)),
        ("iomatch/cifar10", 10, 5000, (6, 150, 29_850, 20_000)),
        ("iomatch/cifar100-20", 100, 500, (20, 500, 9500, 40_000)),
        ("iomatch/cifar100-50", 100, 500, (50, 1250, 23_750, 25_000)),
        ("iomatch/cifar100-80", 100, 500, (80, 2000, 38_000, 10_000)),
    ],
)  # fmt: skip
def test_shipped_protocols_have_the_papers_counts(tmp_path, name, classes, each, expected):
    protocol = shipped(name, test_outliers=None)
    if any(source.startswith("tfds:") for source in protocol.unknown_sources):
        protocol = shipped(name, unknown_sources="uniform")
    data = write_npz(tmp_path / "data.npz", classes, each)
    assert counts(protocol_split(protocol, 0, data)) == expected


@given(st.integers(0, 2**32), st.integers(0, 100))
def test_a_split_is_disjoint_truthful_and_keeps_its_labels_at_any_mismatch(data, seed, percent):
    split = protocol_split(dataclasses.replace(SMALL, mismatch=percent / 100), seed, data)
    labeled, pool = numbers(split.labeled), numbers(split.pool)
    assert len({*labeled, *pool, *numbers(split.test)}) == 18 + 100 + 10
    assert collections.Counter(number % 10 for number in labeled) == dict.fromkeys(range(6), 3)
    assert split.labeled.labels.tolist() == [str(number % 10) for number in labeled]
    assert split.pool_truth.tolist() == [str(number % 10) for number in pool]
    assert sum(number % 10 > 5 for number in pool) == percent
    assert split.pool.labels is None and not split.declared_unknown.any()
    assert labeled == numbers(protocol_split(SMALL, seed, data).labeled)
    assert labeled != numbers(protocol_split(SMALL, seed + 1, data).labeled)


def test_test_outliers_join_only_the_test_set_and_survive_a_split_file(data, tmp_path):
    outside = np.arange(1000, 1040, dtype="<u4").view(np.uint8).reshape(-1, 2, 2, 1)
    np.savez(tmp_path / "outside.npz", images=outside)
    protocol = dataclasses.replace(SMALL, test_outliers=("uniform", str(tmp_path / "outside.npz")))
    split, usual = protocol_split(protocol, 0, data), protocol_split(SMALL, 0, data)
    assert numbers(split.pool) == numbers(usual.pool)
    assert numbers(split.labeled) == numbers(usual.labeled)
    test = numbers(split.test)
    assert test[:10] == numbers(usual.test) and len(set(test)) == 30
    assert set(test[20:]) < set(range(1000, 1040)) and max(test[20:]) > 1020
    names = [f"test_outliers: {name}" for name in protocol.test_outliers]
    assert split.test.labels[10:].tolist() == np.repeat(names, 10).tolist()
    assert numbers(protocol_split(protocol, 1, data).test) == test

    save_split(split, tmp_path / "split.json")
    listed = dataclasses.replace(protocol, split_file=str(tmp_path / "split.json"))
    again = protocol_split(listed, 1, data).test
    assert numbers(again) == test and again.labels.tolist() == split.test.labels.tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test_outliers": "uniform", "unknown_sources": "uniform"}, "pool never held"),
        ({"test_outliers": ["uniform", "uniform"]}, "distinct sources"),
        ({"test_outliers": 3}, "distinct sources"),
        ({"test_outliers": "nowhere"}, "nowhere"),
    ],
)
def test_wrong_test_outliers_are_refused(data, changes, message):
    with pytest.raises(InputError, match=message):
        protocol_split(dataclasses.replace(SMALL, **changes), 0, data)


def test_position_in_the_pool_does_not_tell_the_truth(data):
    is_unknown = protocol_split(SMALL, 0, data).pool_truth > "5"
    assert 35 < np.flatnonzero(is_unknown).mean() < 65


@pytest.mark.parametrize(
    ("mismatch", "expected"),
    [
        (0, (9200, 0)),
        (0.2, (9200, 2300)),
        (0.4, (9200, 6134)),
        (0.8, (9200, 36_800)),
        (1, (0, 9200)),
    ],
)
def test_wads_pool_grows_by_exact_fractions(mismatch, expected):
    assert pool_counts(shipped("wad/cifar10", mismatch=mismatch), 9200, 40_000) == expected


def test_what_the_data_cannot_meet_is_explained(data):
    with pytest.raises(InputError, match=r"at most 0\.813"):
        pool_counts(shipped("wad/cifar10", mismatch=0.82), 9200, 40_000)
    for changes, message in [
        ({"labels_per_class": 41}, "has only 40 training images"),
        ({"labels_per_class": None, "label_share": 0.01}, "no label"),
        ({"pool_size": 300, "mismatch": 0.9}, r"from 0\.26 to 0\.533"),
        ({"pool_size": 999}, "to 382 at the most"),
        ({"known_classes": [0, 12]}, "class id 12"),
        ({"known_classes": [0, "0"]}, "both id and name"),
        ({"mismatch": 1.5}, r"protocol\.mismatch is 1\.5"),
        ({"mismatch": "30%"}, r"protocol\.mismatch"),
        ({"pool_size": 10.5}, "whole number"),
        ({"known_classes": [1, 1]}, "distinct"),
        ({"label_share": 0.1}, "Set one of"),
    ]:
        with pytest.raises(InputError, match=message):
            protocol_split(dataclasses.replace(SMALL, **changes), 0, data)


def test_a_protocol_takes_numpys_numbers_and_paths_like_other_settings(tmp_path):
    given = {"labels_per_class": np.int64(3), "pool_size": "1e2", "split_file": tmp_path}
    protocol = dataclasses.replace(SMALL, **given)
    assert repr(protocol) == repr(dataclasses.replace(SMALL, split_file=str(tmp_path)))


def test_classes_are_found_by_name_where_the_data_has_names_and_else_by_id(tmp_path, save, data):
    protocol = shipped("paf/cifar10", labels_per_class=1, pool_size=0)
    assert protocol_split(protocol, 0, data).classes == tuple("234567")
    backwards = write_npz(tmp_path / "backwards.npz", class_names=CIFAR[4:] + CIFAR[:4])
    split = protocol_split(protocol, 0, backwards)
    assert split.classes == ANIMALS
    assert sorted(number % 10 for number in numbers(split.labeled)) == [0, 1, 2, 3, 8, 9]

    for part in ("train", "test"):
        for name in ("plane", "car", *ANIMALS):
            save(f"short/{part}/{name.title()}/0.png")
        for id in range(12):
            save(f"numbered/{part}/{id}/0.png")
    assert protocol_split(protocol, 0, tmp_path / "short").classes == tuple(map(str.title, ANIMALS))
    with pytest.raises(InputError, match=r"'airplane'.*Did you mean 'Plane'"):
        protocol_split(shipped("wad/cifar10"), 0, tmp_path / "short")
    first_three = Protocol(known_classes=3, class_count=12, labels_per_class=1, mismatch=0)
    assert protocol_split(first_three, 0, tmp_path / "numbered").classes == ("0", "1", "2")
    with pytest.raises(InputError, match="8 classes, not 12"):
        protocol_split(first_three, 0, tmp_path / "short")


def test_only_the_drawn_outside_images_are_decoded(tmp_path, save, data, monkeypatch):
    for number in range(40):
        save(f"{'ab'[number % 2]}/{number}.png", 200 + number % 2)
    decoded, read = [], decoding.read
    monkeypatch.setattr(decoding, "read", lambda file, **_: decoded.append(file) or read(file))
    sources = [str(tmp_path / "a"), str(tmp_path / "b")]
    split = protocol_split(dataclasses.replace(SMALL, unknown_sources=sources), 0, data)
    pixels = split.pool.load(FORMAT).images[:, 1, 1, 0]
    assert len(decoded) == len(set(decoded)) == 30
    assert set(pixels[split.pool_truth == "unknown"]) == {200, 201}
    assert set(split.pool_truth[pixels == 0]) == set(split.classes)


@pytest.mark.parametrize(("kind", "clipped"), [("gaussian", 0.618), ("uniform", 2 / 256)])
def test_noise_has_the_stated_distribution(data, kind, clipped):
    protocol = dataclasses.replace(SMALL, unknown_sources=kind, mismatch=1, pool_size=1000)
    pixels = protocol_split(protocol, 0, data).pool.load(FORMAT).images
    assert pixels.mean() == pytest.approx(127.5, abs=6)
    assert np.isin(pixels, (0, 255)).mean() == pytest.approx(clipped, abs=0.03)


@pytest.mark.parametrize("sources", [(), ("gaussian",)])
def test_a_saved_split_finds_the_same_images_in_a_reordered_copy(tmp_path, data, sources):
    protocol = dataclasses.replace(SMALL, unknown_sources=sources)
    split = protocol_split(protocol, 0, data)
    save_split(split, tmp_path / "split.json")
    protocol = dataclasses.replace(protocol, split_file=str(tmp_path / "split.json"))
    for copy in (data, write_npz(tmp_path / "reversed.npz", order=slice(None, None, -1))):
        again = protocol_split(protocol, 5, copy)
        for part in ("labeled", "pool", "test"):
            assert numbers(getattr(again, part)) == numbers(getattr(split, part))
        assert (again.classes, again.pool.labels) == (split.classes, None)
        assert again.pool_truth.tolist() == split.pool_truth.tolist()


def test_a_saved_split_of_files_survives_a_move(tmp_path, save):
    for number in range(12):
        save(f"old/{'test' if number > 8 else 'train'}/{number % 3}/{number // 3}.png", number)
    protocol = Protocol(known_classes=2, labels_per_class=1, mismatch=0.2)
    split = protocol_split(protocol, 0, tmp_path / "old")
    expected = numbers(split.labeled), numbers(split.pool)
    save_split(split, tmp_path / "split.json")
    moved = (tmp_path / "old").rename(tmp_path / "new")
    again = protocol_split(Protocol(split_file=str(tmp_path / "split.json")), 1, moved)
    assert (numbers(again.labeled), numbers(again.pool)) == expected


def test_an_npz_split_holds_the_images(tmp_path, data):
    split = protocol_split(SMALL, 0, data)
    save_split(split, tmp_path / "split.npz")
    with np.load(tmp_path / "split.npz") as saved:
        for part in ("labeled", "pool", "test"):
            found = saved[f"x_{part}"].reshape(-1, 4).view("<u4").ravel().astype(int)
            assert found.tolist() == numbers(getattr(split, part))
            assert saved[f"y_{part}"].tolist() == np.where(found % 10 < 6, found % 10, -1).tolist()


def test_a_split_made_elsewhere_is_checked(tmp_path, data):
    def read(known_classes=None, **listing):
        (tmp_path / "split.json").write_text(json.dumps({"labeled": [0, 1], "pool": [5]} | listing))
        protocol = Protocol(split_file=str(tmp_path / "split.json"), known_classes=known_classes)
        return protocol_split(protocol, 0, data)

    split = read()
    assert (split.classes, numbers(split.pool), len(split.test)) == (("0", "1"), [15], 10)
    for listing, message in [
        ({"pool": [400]}, "rows 0 to 399"),
        ({"pool": [-1]}, "no such image"),
        ({"pool": [{"sha256": "0" * 64}]}, "no such image"),
        ({"pool": [1]}, "also under 'labeled'"),
        ({"test": [3, 3]}, "also under 'test'"),
        ({"pool": [1.5]}, "no row or file"),
        ({"pool": 3}, "not a list"),
        ({"labeled": [0, 10]}, "at least two classes"),
        ({"known_classes": 3}, "disagree about class '2'"),
    ]:
        with pytest.raises(InputError, match=message):
            read(**listing)
