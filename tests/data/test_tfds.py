import functools
import hashlib
import http.server
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from importlib.util import spec_from_file_location
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from jaxossl.data import ImageFormat, Protocol, open_source, protocol_split, save_split
from jaxossl.errors import InputError
from tests.data.stock_tfds import prepare_stock_mnist

GREY = ImageFormat(28, 1)


def pairs(images, labels):
    return sorted(
        (image.tobytes(), str(label)) for image, label in zip(images, labels, strict=True)
    )


@pytest.mark.slow
def test_a_stock_data_set_is_prepared_and_read_directly_and_by_protocol(
    tmp_path, monkeypatch, capsys
):
    pytest.importorskip("tensorflow")
    parts = prepare_stock_mnist(tmp_path, monkeypatch)
    assert capsys.readouterr().out == ""

    source = open_source("tfds:mnist:train", labeled=True)
    assert source.native_format().shape == GREY.shape
    loaded = source.load(GREY)
    assert pairs(loaded.images, loaded.labels) == pairs(*parts["train"])
    assert len(set(source.content_keys())) == 600
    assert len(open_source("tfds:mnist:all", labeled=False)) == 800
    sliced = open_source("tfds:mnist:3.0.1:train[:10%]", labeled=True)
    assert sliced.content_keys() == source.content_keys()[:60]
    with pytest.raises(InputError, match=r"no split 'tset'.*test"):
        open_source("tfds:mnist:tset", labeled=False)

    settings = {"dataset": "mnist", "known_classes": 6}
    split = protocol_split(Protocol(**settings, labels_per_class=5, pool_size=100, mismatch=0.3), 0)
    assert split.classes == tuple("012345")
    pool = split.pool.load(GREY).images
    assert set(pairs(pool, split.pool_truth)) <= set(pairs(*parts["train"]))
    assert (split.pool_truth > "5").sum() == 30

    # The split carries over to a copy in the official order, such as torchvision's.
    save_split(split, tmp_path / "split.json")
    by_hash = {hashlib.sha256(x.tobytes()).hexdigest()[:32]: x for x in parts["train"][0]}
    entries = json.loads((tmp_path / "split.json").read_text())["pool"]
    np.testing.assert_array_equal([by_hash[entry["sha256"]] for entry in entries], pool)


@pytest.mark.slow
def test_tiny_imagenet_is_downloaded_prepared_and_read_without_tensorflow(tmp_path):
    names = [f"n{number:08}" for number in range(200)]

    def jpeg(value, mode="RGB"):
        buffer = io.BytesIO()
        Image.new("L", (64, 64), value).convert(mode).save(buffer, "JPEG", quality=100)
        return buffer.getvalue()

    with zipfile.ZipFile(tmp_path / "tiny.zip", "w") as archive:
        add = lambda name, content: archive.writestr(f"tiny-imagenet-200/{name}", content)  # noqa: E731
        add("wnids.txt", "\n".join(reversed(names)))
        add("val/val_annotations.txt", f"val_0.JPEG\t{names[7]}\t0\t0\t63\t63\n")
        add("val/images/val_0.JPEG", jpeg(7))
        for id, name in enumerate(names):
            add(f"train/{name}/{name}_boxes.txt", "")
            add(f"train/{name}/images/{name}_0.JPEG", jpeg(id, "L" if id % 2 else "RGB"))

    script = """
import json, sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "tensorflow" else find(name, *rest)
from jaxossl.data import *
from jaxossl.data import tiny_imagenet
tiny_imagenet.URL = sys.argv[1] + ".missing"
try:
    open_source("tfds:tiny_imagenet:train", False)
except ValueError as error:
    print(error, file=sys.stderr)
tiny_imagenet.URL = sys.argv[1]
split = protocol_split(Protocol(dataset="tiny_imagenet", test_split="validation", known_classes=3,
                                labels_per_class=1, pool_size=20, mismatch=1), 0)
value = lambda source: source.load(ImageFormat(32, 3)).images[:, 9, 9, 2].tolist()
print(json.dumps([split.classes, value(split.pool), split.pool_truth.tolist(), value(split.test),
                  split.test.labels.tolist()]))
"""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = subprocess.run(
            [sys.executable, "-c", script, f"http://127.0.0.1:{server.server_port}/tiny.zip"],
            env=os.environ | {"TFDS_DATA_DIR": str(tmp_path / "tfds"), "no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        server.shutdown()
    assert result.returncode == 0, result.stderr
    assert "Could not download and prepare tiny_imagenet" in result.stderr
    classes, values, truth, test_values, test_labels = json.loads(result.stdout)
    assert classes == names[:3]
    assert len(values) == 20 and [names[value] for value in values] == truth
    assert (test_values, test_labels) == ([7], [names[7]])


@pytest.mark.slow
def test_lsun_is_prepared_from_its_databases_without_tensorflow_io(tmp_path, monkeypatch):
    pytest.importorskip("tensorflow")
    lmdb = pytest.importorskip("lmdb")
    from tensorflow_datasets.core import shuffle
    from tensorflow_datasets.image import lsun

    values = {"train": range(0, 240, 10), "val": [5, 15]}
    for split, greys in values.items():
        folder = tmp_path / f"tower_{split}_lmdb"
        with lmdb.open(str(folder)) as database, database.begin(write=True) as writing:
            for grey in greys:
                buffer = io.BytesIO()
                image = Image.new("RGB", (40, 30), (grey,) * 3)
                image.save(buffer, "WEBP" if grey % 20 else "JPEG", quality=100, lossless=True)
                writing.put(f"{grey:040x}".encode(), buffer.getvalue())
        shutil.make_archive(str(folder), "zip", tmp_path, folder.name)

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setitem(sys.modules, "tensorflow_io", None)
    monkeypatch.setattr(lsun, "LSUN_SCENE_URL", f"{tmp_path}/%s_%s_lmdb.zip")
    monkeypatch.setattr(shuffle, "MAX_MEM_BUFFER_SIZE", 1000)  # a real scene spills to disk too
    for split, greys in zip(("train", "validation"), values.values(), strict=True):
        loaded = open_source(f"tfds:lsun/tower:{split}", labeled=False).load(GREY)
        assert sorted(loaded.images[:, 9, 9, 0]) == list(greys)


@pytest.mark.parametrize(
    ("name", "module", "remedy"),
    [
        ("cifar10", "tensorflow", r'pip install "\.\[tfds\]"'),
        ("lsun/tower", "lmdb", r'pip install "\.\[tfds\]"'),
        ("caltech_birds2011", "cv2", "pip install opencv-python-headless"),
        ("tiny_imagenet", "array_record.python.array_record_module", "pip install array_record"),
    ],
)
@pytest.mark.parametrize("failure", ["ModuleNotFoundError", "AttributeError"])
def test_a_missing_or_broken_package_is_named_before_the_download(
    name, module, remedy, failure, tmp_path, monkeypatch
):
    from tensorflow_datasets.core import DatasetBuilder

    def download(self):
        pytest.fail("the download began")

    stand_in = tmp_path / "stand_in.py"
    stand_in.write_text(f"raise {failure}('the reason')")

    def find_spec(wanted, *rest):
        return spec_from_file_location(module, stand_in) if wanted == module else None

    monkeypatch.setattr(DatasetBuilder, "download_and_prepare", download)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=find_spec), *sys.meta_path])
    with pytest.raises(InputError, match=f"needs {module.split('.')[0]}.*the reason.*{remedy}"):
        open_source(f"tfds:{name}:train", labeled=False)


@pytest.mark.parametrize(
    ("spec", "message"),
    [("tfds:cifar10", "lacks a name or a split"), ("tfds:cifra10:test", "cifra10")],
)
def test_a_wrong_name_is_explained(spec, message, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(InputError, match=message):
        open_source(spec, labeled=False)
