"""The frozen mode's quality with DINOv2, on photos that any Debian machine can install.

They are the cut-out photos among Tux Paint's stamps: `apt-get install tuxpaint-stamps-default`.
"""

import os
from pathlib import Path

import pytest
from PIL import Image, ImageOps

import jaxossl

STAMPS = Path(os.environ.get("JAXOSSL_TEST_STAMPS", "/usr/share/tuxpaint/stamps"))
CLASSES = {
    "mammals": "animals/mammals/**/*.png",
    "fruit": "food/fruit/*.png",
    "flowers": "plants/flowers/**/*.png",
    "coins": "symbols/money/*/coins/*.png",
    "birds": "animals/birds/*.png",
    "vegetables": "food/vegetables/*.png",
    "vehicles": "vehicles/**/*.png",
    "instruments": "hobbies/music/**/*.png",
    "tools": "household/tools/*.png",
}


@pytest.fixture
def photos(tmp_path):
    """Class folders of square JPEG files, each with one stamp on white."""
    if not STAMPS.is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("needs Debian's tuxpaint-stamps-default, or its stamps folder in JAXOSSL_TEST_STAMPS")
    for name, pattern in CLASSES.items():
        folder = tmp_path / name
        folder.mkdir(parents=True)
        files = sorted(path.relative_to(STAMPS) for path in STAMPS.glob(pattern))
        files = [
            path for path in files if "cartoon" not in path.parts and "mirror" not in path.name
        ]
        assert len(files) >= 10, f"{STAMPS} has too few {name}"
        for number, path in enumerate(files):
            stamp = Image.open(STAMPS / path).convert("RGBA")
            photo = Image.alpha_composite(Image.new("RGBA", stamp.size, "white"), stamp)
            square = ImageOps.pad(photo.convert("RGB"), (224, 224), color="white")
            square.save(folder / f"{number:03}.jpg", quality=95)
    return tmp_path


@pytest.mark.slow
def test_unknown_classes_are_found_among_real_photos(photos, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from decisions import means, run

    files = sorted(photos.glob("*/*.jpg"))
    collection = {"embeddings": jaxossl.embed(files), "labels": [f.parent.name for f in files]}
    mixed, clean = (
        means([run(collection, kind, 5, seed) for seed in range(20)])
        for kind in ("As it comes", "Clean pool")
    )
    assert mixed["accuracy"] >= 89 and mixed["auroc"] >= 90 and mixed["of_ideal"] >= 75
    assert clean["auroc"] >= 70
    for mean in (mixed, clean):
        assert mean["rejected"] <= 8 and mean["share_error"] <= 12
