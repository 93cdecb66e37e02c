import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jaxossl import storage
from jaxossl.data import ImageFormat, open_source
from jaxossl.errors import InputError

RGB = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
GREY = RGB[..., 0]
COLOUR = ImageFormat(12, 3)


def load(x, format=COLOUR):
    loaded = open_source(x, labeled=False).load(format)
    assert loaded.skipped == []
    return loaded.images


def palette_image():
    image = Image.fromarray(np.arange(144, dtype=np.uint8).reshape(12, 12))
    image.putpalette(RGB.tobytes())
    return image


@pytest.mark.parametrize(
    ("name", "kind", "image", "expected"),
    [
        ("UPPER.PNG", "PNG", Image.fromarray(RGB), RGB),
        ("really a png é.jpg", "PNG", Image.fromarray(RGB), RGB),
        ("rgba.png", "PNG", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("clear.png", "PNG", Image.new("RGBA", (12, 12)), np.full_like(RGB, 255)),
        ("palette.png", "PNG", palette_image(), RGB),
        ("cmyk.tif", "TIFF", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("deep.png", "PNG", Image.fromarray(GREY.astype(np.uint16) * 257), RGB[..., [0, 0, 0]]),
        ("float.tif", "TIFF", Image.fromarray(GREY / np.float32(255)), RGB[..., [0, 0, 0]]),
        ("grey-alpha.png", "PNG", Image.fromarray(GREY).convert("LA"), RGB[..., [0, 0, 0]]),
        ("bits.bmp", "BMP", Image.fromarray(GREY > 99), 255 * (RGB[..., [0, 0, 0]] > 99)),
    ],
)
def test_ordinary_files_give_the_pixels_that_a_viewer_shows(tmp_path, name, kind, image, expected):
    image.save(tmp_path / name, kind)
    np.testing.assert_array_equal(load(tmp_path)[0], expected)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied(tmp_path, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(tmp_path / "photo.jpg", exif=exif)
    with Image.open(tmp_path / "photo.jpg") as stored:
        np.testing.assert_array_equal(load(tmp_path)[0], np.rot90(np.asarray(stored), turns))


@given(
    st.integers(5, 90),
    st.integers(5, 90),
    st.sampled_from([1, 3, 4]),
    st.builds(
        ImageFormat, st.integers(4, 20), st.sampled_from([1, 3]), st.sampled_from([None, 0.875])
    ),
)
def test_arrays_and_files_of_the_same_pixels_agree(tmp_path_factory, height, width, depth, format):
    pixels = np.random.default_rng(height).integers(
        256, size=(height, width, depth), dtype=np.uint8
    )
    file = tmp_path_factory.mktemp("same") / "image.png"
    Image.fromarray(pixels.squeeze()).save(file)
    expected = load(file, format)
    assert expected.shape == (1, *format.shape)
    wide = pixels.astype(np.uint16) * 257
    for array in (pixels, pixels / 255, pixels.astype(float), pixels.astype(int), wide):
        np.testing.assert_array_equal(load(array[None], format), expected)


@pytest.mark.parametrize(("width", "height"), [(400, 301), (180, 333)])
def test_the_crop_equals_resizing_the_shorter_side_then_cutting_out_the_centre(width, height):
    image = Image.fromarray(RGB).resize((width, height))
    sides = [int(256 * side / min(width, height)) for side in (width, height)]
    left, top = ((side - 224) // 2 for side in sides)
    expected = np.asarray(image.resize(sides, Image.Resampling.BICUBIC))[top:, left:][:224, :224]
    actual = load(image, ImageFormat(224, 3, crop=0.875))[0]
    assert np.abs(actual.astype(int) - expected).max() <= 2  # each of two passes rounds


def test_squashing_is_pillows_bicubic_and_grey_is_its_luma():
    expected = Image.fromarray(RGB[:7]).convert("L").resize((5, 5), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(load(RGB[None, :7], ImageFormat(5, 1))[0, ..., 0], expected)


def test_an_image_in_the_format_is_untouched_even_with_a_crop():
    np.testing.assert_array_equal(load(Image.fromarray(RGB), ImageFormat(12, 3, 0.875))[0], RGB)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(save, side):
    file = save("huge.png")
    content = bytearray(file.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    [(_, reason)] = open_source(file, labeled=False).load(COLOUR).skipped
    assert "the limit is 120,000,000 pixels" in reason


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (RGB[None] / 128 - 1, "run from -"),
        (RGB[None] * 0.7, "floats from 0 to 1"),
        (RGB[None].astype(int) * 9, "run from"),
        (np.full((2, 8, 8), np.nan), "NaN"),
        (np.full((2, 8), np.inf), "NaN or infinity"),
        (np.zeros((2, 3, 8, 8)), "channels last"),
        (np.zeros(5), r"shape \(5,\)"),
        (np.array([["a", "b"]]), "uint8 or float"),
    ],
)
def test_an_array_with_no_clear_meaning_is_refused(array, message):
    with pytest.raises(InputError, match=message):
        load(array)


def test_a_format_is_stored_with_a_model(tmp_path):
    storage.save(ImageFormat(224, 3, 0.875), tmp_path / "format")
    assert storage.load(tmp_path / "format") == ImageFormat(224, 3, 0.875)
