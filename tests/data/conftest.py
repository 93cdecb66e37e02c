import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def save(tmp_path):
    """Write a PNG under tmp_path whose pixels all have one value, so that it can be recognised."""

    def save(name, value=0, size=(8, 8)):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((size[1], size[0], 3), value, np.uint8)).save(path, "PNG")
        return path

    return save
