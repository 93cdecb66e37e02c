import hashlib
import json

import numpy as np
import pytest
from PIL import Image

import jaxossl
from jaxossl.errors import InputError
from jaxossl.exchange.export import export
from tests import helpers

pytestmark = pytest.mark.slow
QUICK = {"method": "supervised", "backbone": "small-8", "steps": 20}


def test_a_protocols_split_is_found_in_a_shuffled_copy_and_trains_again(tmp_path):
    labels, order = np.arange(100) % 5, np.random.default_rng(0).permutation(100)
    images = helpers.shapes(labels)
    test = {"x_test": helpers.shapes(labels[:20], 1), "y_test": labels[:20]}
    np.savez(data := tmp_path / "data.npz", x_train=images, y_train=labels, **test)
    np.savez(copy := tmp_path / "copy.npz", x_train=images[order], y_train=labels[order], **test)
    protocol = {"known_classes": 3, "labels_per_class": 4, "pool_size": 40, "mismatch": 0.25}
    (config := tmp_path / "config.yaml").write_text(json.dumps({"protocol": protocol}))
    jaxossl.fit(config=config, data=data, out=tmp_path / "run", **QUICK)

    export(tmp_path / "run", "split", listed := tmp_path / "split.json")
    export(tmp_path / "run", "split", tmp_path / "split.npz", data=copy)
    arrays, listing = np.load(tmp_path / "split.npz"), json.loads(listed.read_text())
    row_of = {hashlib.sha256(x.tobytes()).hexdigest()[:32]: row for row, x in enumerate(images)}
    for part in ("labeled", "pool"):
        rows = [row_of[entry["sha256"]] for entry in listing[part]]
        np.testing.assert_array_equal(arrays[f"x_{part}"], images[rows])
        np.testing.assert_array_equal(arrays[f"y_{part}"], np.where(labels < 3, labels, -1)[rows])
    assert (arrays["y_pool"] == -1).sum() == 10

    again = tmp_path / "again"
    jaxossl.fit(config=config, data=copy, split_file=str(listed), seed=1, out=again, **QUICK)
    export(again, "split", tmp_path / "again.npz", data=data)
    np.testing.assert_equal(dict(np.load(tmp_path / "again.npz")), dict(arrays))
    with pytest.raises(InputError, match="a file of the run or of its data"):
        export(again, "split", data, overwrite=True, data=data)


def test_files_are_found_by_themselves_and_changed_ones_are_refused(tmp_path):
    images = helpers.shapes(np.arange(12) % 3)
    for row, image in enumerate(images):
        folder = tmp_path / (f"labeled/{row % 3}" if row < 6 else "pool")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(folder / f"{row:02}.png")
    jaxossl.fit(tmp_path / "labeled", tmp_path / "pool", out=tmp_path / "run", **QUICK)
    export(tmp_path / "run", "split", tmp_path / "split.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "split.npz")["x_pool"], images[6:])

    Image.fromarray(images[0, ..., 0]).save(tmp_path / "pool" / "07.png")
    with pytest.raises(InputError, match="The pool images or their labels are not those"):
        export(tmp_path / "run", "split", tmp_path / "changed.npz")


def test_arrays_must_be_given_again(tmp_path):
    data = helpers.open_set()
    jaxossl.fit(**data, out=tmp_path / "run", **QUICK)
    with pytest.raises(InputError, match="came from an array"):
        export(tmp_path / "run", "split", tmp_path / "split.npz")
    export(tmp_path / "run", "split", tmp_path / "split.npz", **data)
    np.testing.assert_array_equal(np.load(tmp_path / "split.npz")["x_test"], data["test"][0])
