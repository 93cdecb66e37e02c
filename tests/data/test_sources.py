import shutil
import unicodedata

import numpy as np
import pytest

from jaxossl.data import ImageFormat, open_source
from jaxossl.errors import InputError

FORMAT = ImageFormat(4, 1)


def values(source):
    return source.load(FORMAT).images[:, 0, 0, 0].tolist()


def stack(*values):
    return np.broadcast_to(np.array(values, np.uint8)[:, None, None], (len(values), 8, 8))


def test_a_folder_is_listed_through_links_and_without_hidden_things(tmp_path, save):
    save("set/cat/deep/er/a.png", 1)
    save(unicodedata.normalize("NFD", "set/café/b.JPG"), 2)
    save("elsewhere/c.png", 3)
    for hidden in ("set/cat/._a.png", "set/.checkpoints/d.png", "set/__MACOSX/e.png"):
        save(hidden)
    (tmp_path / "set/cat/notes.txt").write_text("not an image")
    (tmp_path / "set/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/cat/loop").symlink_to(tmp_path / "set")
    source = open_source(tmp_path / "set", labeled=True)
    assert (source.labels.tolist(), values(source)) == (["café", "cat", "dog"], [2, 1, 3])
    assert open_source(tmp_path / "set", labeled=False).labels is None


@pytest.mark.parametrize("folder", [".", "../set", "../set/"])
def test_paths_are_as_typed_and_files_are_absolute(tmp_path, save, monkeypatch, folder):
    file = save("set/cat/a.png")
    monkeypatch.chdir(tmp_path / "set")
    source = open_source(folder, labeled=True)
    assert source.labels.tolist() == ["cat"]
    assert (source.paths, source.files) == ([f"{folder.rstrip('/')}/cat/a.png"], [str(file)])


def test_a_list_is_concatenated_and_the_last_label_of_a_file_wins(tmp_path, save):
    save("set/cat/a.png", 1), save("set/cat/b.png", 2), save("c.png", 3)
    (tmp_path / "link").symlink_to(tmp_path / "set")
    (tmp_path / "more.csv").write_text("path,label\nlink/cat/a.png,dog\nset/cat/b.png,\nc.png,")
    np.savez(tmp_path / "extra.npz", images=stack(5), labels=["ox"])
    items = [tmp_path / "set", (stack(4), [7]), tmp_path / "more.csv", tmp_path / "extra.npz"]
    source = open_source(items, labeled=True)
    assert values(source) == [1, 2, 4, 3, 5]
    assert source.labels.tolist() == ["dog", "cat", "7", "", "ox"]
    assert (source.paths[2], source.paths[4]) == ("0", f"{tmp_path / 'extra.npz'}:0")
    assert values(source.select([4, 0])) == [5, 1]
    assert values(source.select(source.labels == "")) == [3]


def test_rows_of_arrays_keep_their_numbers():
    source = open_source([stack(1, 2), np.full((9, 7, 3), 3, np.uint8)], labeled=False)
    assert (values(source), source.files) == ([1, 2, 3], None)
    assert source.select([2, 1]).paths == ["2", "1"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([0.0, 1.0, np.nan], ["0", "1", ""]),
        ([0, -1, 10], ["0", "", "10"]),
        ([1, -1, 1], ["1", "-1", "1"]),
        ([b"a", b"b ", b""], ["a", "b", ""]),
        (["a", None, "b"], ["a", "", "b"]),
    ],
)
def test_labels_become_class_names(labels, expected):
    assert open_source((stack(1, 2, 3), labels), labeled=True).labels.tolist() == expected


def test_embeddings_load_as_float32(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(5, 3))
    np.savez(tmp_path / "e.npz", embeddings=vectors, labels=[1, 0, 1, 1, 0], class_names=["a", "b"])
    source = open_source(tmp_path / "e.npz", labeled=True)
    loaded = source.load(None)
    assert (source.embedding_width, "".join(loaded.labels)) == (3, "babba")
    np.testing.assert_array_equal(loaded.images, vectors.astype(np.float32), strict=True)
    with pytest.raises(InputError, match="holds embeddings"):
        source.load(FORMAT)
    with pytest.raises(InputError, match="mixes embeddings of width 3 and images"):
        open_source([vectors, stack(1)], labeled=False)


def test_the_native_format_is_the_typical_one_and_survives_damage(tmp_path, save):
    for number, size in enumerate([(10, 20), (40, 30), (900, 900)]):
        save(f"{number}.png", size=size)
    (tmp_path / "bad.png").write_text("damaged")
    assert open_source(tmp_path, labeled=False).native_format().shape == (30, 30, 3)
    assert open_source(stack(1), labeled=False).native_format().shape == (8, 8, 1)


def test_content_keys_follow_content_and_not_names(tmp_path, save):
    shutil.copy(save("a.png", 1), tmp_path / "b.png")
    save("c.png", 2)
    a, b, c = open_source(tmp_path, labeled=False).content_keys()
    assert a == b != c
    save("a.png", 2)
    assert open_source(tmp_path, labeled=False).content_keys() == [c, b, c]
    a, b, c = open_source(stack(1, 1, 2), labeled=False).content_keys()
    assert a == b != c


def test_bad_input_names_its_cause(tmp_path, save):
    save("flat/a.png"), save("whole/train/cat/a.png"), save("whole/test/cat/a.png")
    (tmp_path / "gone.csv").write_text("path,label\nnowhere.png,cat")
    (tmp_path / "cut.npz").write_bytes(b"PK")
    np.savez(tmp_path / "bare.npz", images=stack(1))
    np.savez(tmp_path / "short.npz", images=stack(1, 2), labels=[0])
    np.savez(tmp_path / "pickle.npz", images=stack(1), labels=np.array([{}]))
    for name, message in {
        "missing": "missing does not exist",
        "flat": "no images in class subfolders",
        "flat/a.png": "Labels are needed",
        "whole": "are splits",
        "gone.csv": "'nowhere.png'.*no such file",
        "cut.npz": "Cannot read",
        "bare.npz": "no array named labels",
        "short.npz": "2 images but labels of shape",
        "pickle.npz": "Python objects",
    }.items():
        with pytest.raises(InputError, match=message):
            open_source(tmp_path / name, labeled=True)
