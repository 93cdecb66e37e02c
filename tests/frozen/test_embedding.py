import dataclasses
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from jaxossl.data import ImageFormat, open_source
from jaxossl.errors import InputError
from jaxossl.frozen import embed_source, embedding
from jaxossl.models.pretrained import load_pretrained
from tests.pretrained.tiny import write_dinov2

PIXELS = np.random.default_rng(0).integers(256, size=(11, 12, 12, 3), dtype=np.uint8)


@pytest.fixture
def pretrained(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOSSL_CACHE", str(tmp_path / "cache"))
    write_dinov2(tmp_path / "model")
    return load_pretrained(tmp_path / "model", 12)


@pytest.fixture
def photos(tmp_path):
    for index, pixels in enumerate(PIXELS):
        folder = tmp_path / "photos" / "ab"[index > 5]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index:02}.png")
    return tmp_path / "photos"


@pytest.fixture
def computed(monkeypatch):
    """The number of images that each call had to embed."""
    counts, embed = [], embedding._embed

    def counting(source, rows, *rest):
        counts.append(len(rows))
        return embed(source, rows, *rest)

    monkeypatch.setattr(embedding, "_embed", counting)
    return counts


def directly(pretrained, pixels):
    scaled = ((pixels / 255 - pretrained.mean) / pretrained.std).astype("f4")
    return jax.jit(pretrained.backbone.apply)(pretrained.variables, scaled)


def test_rows_line_up_round_damaged_and_repeated_images(pretrained, photos, computed):
    for name in ("a/01.png", "b/06.png"):
        (photos / name).write_bytes(b"not an image")
    shutil.copy(photos / "a/00.png", photos / "b/11.png")
    kept = [0, 2, 3, 4, 5, 7, 8, 9, 10, 11]
    for _ in range(2):
        result = embed_source(open_source(photos, labeled=True), pretrained)
        expected = directly(pretrained, PIXELS[np.array(kept) % 11])
        np.testing.assert_allclose(result.images, expected, atol=1e-5)
        assert list(result.kept) == kept and "".join(result.labels) == "aaaaabbbbb"
        assert [path[-6:] for path in result.paths] == [f"{row:02}.png" for row in kept]
        assert [path[-6:] for path, _ in result.skipped] == ["01.png", "06.png"]
    assert computed == [10, 1]


def test_the_cache_follows_content_weights_and_format(pretrained, photos, computed, tmp_path):
    embed_source(open_source(photos, labeled=False), pretrained)
    moved = photos.rename(tmp_path / "moved")
    Image.fromarray(255 - PIXELS[0]).save(moved / "a/00.png")
    source = open_source(moved, labeled=False)
    embed_source(source, pretrained)
    embed_source(source, dataclasses.replace(pretrained, format=ImageFormat(12, 3, 0.5)))
    write_dinov2(tmp_path / "model", seed=1)
    embed_source(source, load_pretrained(tmp_path / "model", 12))
    assert computed == [11, 1, 11, 11]


def test_deep_images_share_no_features_across_levels(pretrained, computed):
    def embed(pixels, levels):
        format = dataclasses.replace(pretrained.format, levels=levels)
        source = open_source(pixels, labeled=False)
        return embed_source(source, dataclasses.replace(pretrained, format=format)).images

    ordinary = embed(PIXELS, None)
    embed(PIXELS, (0, 255))  # as a run reads them
    assert computed == [11, 0]
    deep = PIXELS.astype(np.uint16) * 4 + 1000
    np.testing.assert_allclose(embed(deep, (1000, 2020)), ordinary, atol=1e-5)
    np.testing.assert_allclose(
        embed(deep, (1000, 3040)), embed(np.rint(PIXELS / 2).astype(np.uint8), None), atol=1e-5
    )
    # Without levels, an image's features do not depend on the images beside it.
    np.testing.assert_allclose(embed(deep[:1], None), embed(deep, None)[:1], atol=1e-5)


def test_an_interrupted_run_keeps_what_it_had_done(pretrained, computed, monkeypatch):
    source, embed = open_source(PIXELS, labeled=False), embedding._embed

    def interrupted(*arguments):
        yield next(embed(*arguments))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(embedding, "_embed", interrupted)
        embed_source(source, pretrained)
    result = embed_source(source, pretrained)
    assert computed == [11, 11 - embedding.CPU_BATCH]
    np.testing.assert_allclose(result.images, directly(pretrained, PIXELS), atol=1e-5)


def test_a_damaged_cache_is_named(pretrained, tmp_path):
    nothing = open_source(PIXELS, labeled=False).select([])
    assert embed_source(nothing, pretrained).images.shape == (0, 8)
    (file,) = (tmp_path / "cache" / "features").iterdir()
    file.write_bytes(b"x" * 5000)
    with pytest.raises(InputError, match=f"{file.name}.*delete it"):
        embed_source(nothing, pretrained)
