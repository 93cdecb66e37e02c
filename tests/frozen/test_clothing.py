import zipfile

import numpy as np
import pytest

from benchmarks.clothing import REFERENCE_KNOWN, draw_split, embed_photos, measure


@pytest.mark.slow
def test_the_reference_split_of_real_photos(real_data, tmp_path):
    with zipfile.ZipFile(real_data / "clothing.zip") as archive:
        archive.extractall(tmp_path)
    features, classes = embed_photos(next(tmp_path.rglob("train")).parent)
    runs = [
        measure(features, draw_split(classes, [*REFERENCE_KNOWN], "Reference split", seed), seed)
        for seed in range(10)
    ]
    mean = {key: np.mean([run[key] for run in runs]) for key in runs[0]}
    assert mean["accuracy"] >= mean["regression"]
    assert mean["auroc"] >= 0.96
    assert mean["kept"] == pytest.approx(0.95, abs=0.025)
