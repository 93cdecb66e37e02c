import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxossl
from jaxossl.calibration.cutoff import Cutoff
from jaxossl.data import ImageFormat
from jaxossl.errors import InputError
from jaxossl.exchange.export import export
from jaxossl.methods.paf.detector import Instability
from jaxossl.models.small import SmallNet
from tests import helpers
from tests.exchange import made, own_code
from tests.pretrained import tiny

PAGE = Path(__file__).parents[2] / "docs" / "export.md"
SERVER = """
import sys
sys.modules.update(jaxossl=None, flax=None, optax=None, safetensors=None)
{snippet}
inputs = [np.load(name) if name.endswith(".npy") else prepare(name) for name in sys.argv[1:]]
print(json.dumps({{name: column.tolist() for name, column in predict(inputs).items()}}))
"""


def serve(run, files):
    """The page's own code, in a process where jaxossl and Flax cannot be imported."""
    export(run, "jax", run.parent / "model.zip")
    (snippet,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    command = [sys.executable, "-c", SERVER.format(snippet=snippet), *map(str, files)]
    done = subprocess.run(command, cwd=run.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_same(served, predicted):
    for name in ("label", "is_unknown"):
        assert served[name] == predicted[name].tolist()
    for name in ("confidence", "unknown_score"):
        np.testing.assert_allclose(served[name], predicted[name], rtol=2e-4, atol=2e-5)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)

    def noise(*shape):
        coarse = Image.fromarray(rng.integers(256, size=(5, 5, *shape[2:]), dtype=np.uint8))
        return coarse.resize(shape[1::-1], Image.Resampling.NEAREST)

    turned = Image.Exif()
    turned[0x0112] = 6
    noise(301, 187, 3).save(folder / "turned.jpg", exif=turned)
    noise(33, 90, 3).convert("CMYK").save(folder / "cmyk.jpg")
    noise(40, 21, 4).save(folder / "clear.png")
    noise(19, 23, 2).save(folder / "clear-grey.png")
    noise(30, 30, 3).quantize(8).save(folder / "palette.gif", transparency=2)
    pale = Image.new("LA", (17, 12))
    pale.paste((250, 255), (3, 3, 9, 8))
    pale.save(folder / "pale.png")
    noise(6, 70, 3).save(folder / "panorama.png")
    noise(5, 7).save(folder / "small-grey.png")
    noise(8, 8, 3).save(folder / "exact.png")
    Image.fromarray(rng.integers(2**16, size=(9, 14), dtype=np.uint16)).save(folder / "deep.png")
    return sorted(folder.iterdir())


PAF = Instability("instability", "features", "jitter", 2, True)
MODELS = {
    "cropped, with PAF's score": lambda: made.predictor(
        SmallNet(4), ImageFormat(8, 3, 0.8), PAF, mirror=True
    ),
    "padded, with levels": lambda: made.predictor(
        SmallNet(4), ImageFormat(8, 3, pad=True, adaptive=True, levels=(0, 65535)), PAF
    ),
    "grey, with the user's backbone": lambda: made.predictor(
        own_code.Dropped(), ImageFormat(8, 1), PAF
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_documented_server_equals_predict_on_photos_of_any_size(kind, photos, tmp_path):
    model = MODELS[kind]()
    middle = np.median(model.predict(photos)["unknown_score"])
    model = dataclasses.replace(model, cutoff=Cutoff(float(middle), "a test"))
    served = serve(made.run_folder(tmp_path / "run", model), photos)
    assert sum(served["is_unknown"]) == len(photos) // 2
    assert_same(served, model.predict(photos))


@pytest.mark.slow
def test_a_run_on_embeddings_is_served(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    centres = rng.normal(size=(5, 16))
    pool = (centres[np.arange(100) % 5] + 0.3 * rng.normal(size=(100, 16))).astype(np.float32)
    labeled = centres[labels] + 0.3 * rng.normal(size=(60, 16))
    model = jaxossl.fit((labeled, labels), pool, out=tmp_path / "run")
    for row in range(10):
        np.save(tmp_path / f"{row}.npy", pool[row])
    served = serve(tmp_path / "run", sorted(tmp_path.glob("*.npy")))
    assert_same(served, model.predict(pool[:10]))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["frozen", "sieve", "wad"])
def test_a_trained_run_is_served(method, photos, tmp_path):
    options = {"method": method, "backbone": "small-8", "steps": 60}
    if method == "frozen":
        tiny.write_dinov2(tmp_path / "backbone")
        options = {"backbone": str(tmp_path / "backbone"), "image_size": 12}
    model = jaxossl.fit(**helpers.open_set(), **options, out=tmp_path / "run")
    photos = [photo for photo in photos if photo.name != "deep.png"]  # which is on another scale
    assert_same(serve(tmp_path / "run", photos), model.predict(photos))


@pytest.fixture
def run(tmp_path):
    return made.run_folder(tmp_path / "run", made.predictor(SmallNet(4)))


def test_an_existing_file_is_replaced_only_on_request(run, tmp_path):
    (out := tmp_path / "mine.safetensors").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        export(run, "torch", out)
    with pytest.raises(InputError, match=r"no split\.json"):
        export(run, "split", out, overwrite=True)
    assert out.read_text() == "mine"
    export(run, "torch", out, overwrite=True)
    assert out.stat().st_size > 1000


@pytest.mark.parametrize(
    ("name", "cause"), [("run/model.safetensors", "a file of the run"), ("run", "a folder")]
)
def test_the_run_itself_is_never_overwritten(name, cause, run, tmp_path):
    with pytest.raises(InputError, match=cause):
        export(run, "torch", tmp_path / name, overwrite=True)
    assert jaxossl.load(run).classes == made.CLASSES
