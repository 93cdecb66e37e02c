"""The frozen mode's quality with DINOv2, on photos that any Debian machine can install.

They are the cut-out photos among Tux Paint's stamps: `apt-get install tuxpaint-stamps-default`.
"""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from benchmarks.clothing import draw_split, embed_photos, measure

STAMPS = Path(os.environ.get("JAXOSSL_TEST_STAMPS", "/usr/share/tuxpaint/stamps"))
KNOWN = {
    "mammals": "animals/mammals/**/*.png",
    "fruit": "food/fruit/*.png",
    "flowers": "plants/flowers/**/*.png",
    "coins": "symbols/money/*/coins/*.png",
}
UNKNOWN = {  # the first two are close to a known class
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
    for name, pattern in (KNOWN | UNKNOWN).items():
        folder = tmp_path / "train" / name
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
def test_unknown_classes_are_found_among_real_photos(photos):
    features, classes = embed_photos(photos)

    def mean_of_runs(pool):
        runs = [
            measure(features, draw_split(classes, [*KNOWN], pool, seed), seed) for seed in range(10)
        ]
        return {key: np.mean([run[key] for run in runs]) for key in runs[0]}

    mixed, clean = mean_of_runs("As it comes"), mean_of_runs("Clean")
    # The comments give the measured values.
    assert mixed["accuracy"] >= 0.97  # 0.989
    assert mixed["auroc"] >= 0.88  # 0.907
    assert mixed["rejected"] >= 0.6  # 0.71
    assert clean["auroc"] >= 0.73  # 0.771
    for mean in (mixed, clean):
        assert mean["kept"] == pytest.approx(0.95, abs=0.04)
        assert mean["estimate"] == pytest.approx(mean["share"], abs=0.15)
