"""Nothing of an image is lost on its way in: not its ends, its depth or its content's colour."""

import io
import struct
import zlib
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jaxossl.data import ImageFormat, open_source
from jaxossl.data.depth import with_levels
from jaxossl.data.stores import array_store
from jaxossl.errors import InputError

RNG = np.random.default_rng(0)
RGB = RNG.integers(256, size=(12, 12, 3), dtype=np.uint8)
# Blocks of 2 x 2 pixels, from black to white in every image.
GREYS = RNG.integers(256, size=(6, 6, 6), dtype=np.uint8)
GREYS[:, 0, :2] = 0, 255
GREYS = GREYS.repeat(2, 1).repeat(2, 2)
COLOUR = ImageFormat(12, 3, adaptive=True, levels=(0, 255))


def load(x, format=COLOUR):
    loaded = open_source(x, labeled=False).load(format)
    assert loaded.skipped == []
    return loaded.images


def files(folder, stack):
    folder.mkdir()
    for number, pixels in enumerate(stack):
        Image.fromarray(pixels).save(folder / f"{number}.tif")
    return folder


def fitted(x, pool=None):
    pool = None if pool is None else open_source(pool, labeled=False)
    return with_levels(ImageFormat(12, 1), open_source(x, labeled=False), pool)


def assert_shows(found, expected=GREYS, levels=128):
    """The same pictures up to one scale for all, with at least so many grey levels."""
    slope, offset = np.polyfit(expected.ravel(), found.ravel(), 1)
    assert slope * 255 >= levels
    np.testing.assert_allclose(found.ravel(), slope * expected.ravel() + offset, atol=1.5)


@given(st.floats(1, 40), st.booleans(), st.booleans())
def test_a_subject_at_either_end_of_any_photo_is_kept(aspect, upright, last):
    photo = np.zeros((20, round(20 * aspect), 3), np.uint8)
    photo[:, : photo.shape[1] // 8, 2] = 255
    photo = photo[:, ::-1] if last else photo
    photo = photo.swapaxes(0, 1) if upright else photo
    (seen,) = load(photo[None], ImageFormat(64, 3, pad=True))
    blue, black = (seen[..., 0] == 0) & (seen[..., 2] > 127), seen[..., 0] == 0
    assert black.mean() == pytest.approx(aspect**-0.5, abs=0.02)
    assert blue.sum() / black.sum() == pytest.approx((photo[..., 2] > 0).mean(), abs=0.02)


DEPTHS = {
    "12 bits": GREYS.astype(np.uint16) * 16,
    "14 bits": GREYS.astype(np.uint16) * 64,
    "16 bits": GREYS.astype(np.uint16) * 257,
    "8 bits in 16": GREYS.astype(np.uint16),
    "8 bits in 32": GREYS.astype(np.int32),
    "thermal counts": GREYS.astype(np.uint16) + 29_000,
    "32 bits": GREYS.astype(np.int32) * 100_000,
    "Hounsfield units": GREYS.astype(np.int32) * 9 - 1024,
    "degrees": GREYS / np.float32(7) - 12,
    "faint floats": GREYS * np.float32(1e-7),
    "floats to 1": GREYS / np.float32(255),
}


@pytest.mark.parametrize("depth", DEPTHS)
def test_deep_images_keep_their_contrast_on_one_scale(depth, tmp_path):
    folder = files(tmp_path / "deep", DEPTHS[depth])
    format = open_source(folder, labeled=False).native_format()
    assert format == fitted(DEPTHS[depth])
    assert_shows(found := load(folder, format), levels=200)
    np.testing.assert_array_equal(load(DEPTHS[depth], format), found)
    np.testing.assert_array_equal(load(folder / "3.tif", format)[0], found[3])


def test_brightness_still_tells_deep_images_apart():
    dimmed = GREYS // np.uint16([1, 2, 3, 4, 8, 16])[:, None, None]
    assert_shows(load(deep := dimmed * 9 + 500, fitted(deep)), dimmed)


@pytest.mark.parametrize(("dtype", "marks"), [("u2", (0, 65535)), ("f4", (np.nan, np.inf))])
def test_hot_pixels_and_missing_regions_do_not_flatten_the_rest(dtype, marks, tmp_path):
    deep = GREYS.astype(dtype) + 7000
    deep[:, 8:, 8:], deep[:, 9, 0], deep[:, 11, 2] = *marks, 40_000
    folder = files(tmp_path / "deep", deep)
    assert_shows(load(folder, fitted(folder))[:, :8], GREYS[:, :8], levels=64)


def test_the_pool_widens_the_scale_but_its_strays_do_not():
    deep = DEPTHS["12 bits"]
    format = fitted(deep // 2, np.concatenate([deep, DEPTHS["16 bits"][:2]]))
    assert_shows(load(deep, format), levels=200)


FULL = ["8 bits", "8 bits in 16", "8 bits in 32", "16 bits", "floats to 1"]
SENSORS, PICTURES = ["12 bits", "14 bits"], ["8 bits", "floats to 1"]
# The second may as well be a darker exposure on the first one's scale.
UNDECIDABLE = [("14 bits", "12 bits"), ("16 bits", "14 bits"), ("Hounsfield units", "12 bits")]


@pytest.mark.parametrize("as_files", [False, True])
@pytest.mark.parametrize("trained", ["8 bits", *DEPTHS])
def test_another_scale_is_converted_or_refused(trained, as_files, tmp_path):
    stacks = {"8 bits": GREYS, **DEPTHS}
    format = fitted(stacks[trained])
    for name, stack in stacks.items():
        try:
            x = files(tmp_path / name, stack) if as_files else stack
            loaded = open_source(x, labeled=False).load(format)
            reasons = [reason for _, reason in loaded.skipped]
        except InputError as error:
            reasons = [str(error)] * len(stack)
        is_certain = name == trained or (name in FULL and trained in FULL)
        if reasons:
            assert len(reasons) == len(stack) and "but the model takes" in reasons[0]
            # In 16 bits, values up to 255 may be a dark frame.
            assert not is_certain or (trained == "16 bits" and name.startswith("8 bits in"))
        elif is_certain:
            assert_shows(loaded.images, levels=200)
        else:
            assert (trained, name) in UNDECIDABLE or (trained in SENSORS and name in PICTURES)
            assert name not in PICTURES or (loaded.images[..., 0] == GREYS).all()


def test_a_blank_or_dark_frame_is_no_other_scale():
    deep = DEPTHS["12 bits"].copy()
    format = fitted(deep)
    deep[0] //= 64
    assert load(deep, format)[0].max() == 4
    assert not load(np.zeros((1, 12, 12), np.uint16), format).any()


def png(*chunks):
    def chunk(kind, data, crc=None):
        crc = zlib.crc32(kind + data) if crc is None else crc
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", crc)

    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*parts) for parts in chunks)


def pixel_chunks(pixels):
    rows = b"".join(b"\0" + row.astype(row.dtype.newbyteorder(">")).tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", 12, 12, 8 * pixels.itemsize, 2, 0, 0, 0)
    return (b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")


def tiff(pixels, order, deflate):
    data = pixels.astype(pixels.dtype.newbyteorder(order)).tobytes()
    data = zlib.compress(data) if deflate else data
    channels, is_float = pixels.shape[2], pixels.dtype.kind == "f"
    tags = {256: 12, 257: 12, 258: 8 * pixels.itemsize, 259: 8 if deflate else 1}
    tags |= {262: 2 if channels == 3 else 1, 273: 8, 277: channels, 278: 12, 279: len(data)}
    tags |= {339: 3 if is_float else 1}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(data))
    return start + data + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


DEEP_RGB, FLOAT64 = RGB.astype(np.uint16) + 1000, GREYS[0, ..., None] + 1000.0


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (png(*pixel_chunks(DEEP_RGB)), RGB),
        *((tiff(DEEP_RGB, order, deflate), RGB) for order in "<>" for deflate in (False, True)),
        *((tiff(FLOAT64, order, False), GREYS[0, ..., None].repeat(3, 2)) for order in "<>"),
        (tiff(FLOAT64, "<", True), GREYS[0, ..., None].repeat(3, 2)),
    ],
    ids=range(8),
)
def test_deep_colour_and_float64_files_keep_every_bit(content, expected, tmp_path):
    (file := tmp_path / "deep.tif").write_bytes(content)
    np.testing.assert_array_equal(load(file, replace(COLOUR, levels=(1000, 1255)))[0], expected)


@given(st.tuples(*[st.integers(0, 255)] * 3), st.sampled_from([1, 60, 255]), st.booleans())
def test_content_of_any_colour_shows_on_a_transparent_ground(colour, opacity, fills_ground):
    pixels = np.zeros((12, 12, 4), np.uint8)
    pixels[np.s_[:] if fills_ground else np.s_[3:9, 3:9]][..., :3] = colour
    pixels[3:9, 3:9, 3] = opacity
    (seen,) = load(pixels[None], replace(COLOUR, channels=1)).astype(int)
    assert abs(seen[5, 5] - seen[0, 0]) >= 32
    assert tuple(load(pixels[None])[0, 5, 5]) == colour


@pytest.mark.parametrize(
    ("left", "right", "backdrop"), [(0, 90, 255), (255, 255, 0), (255, 0, 128)]
)
def test_the_backdrop_is_white_unless_that_hides_the_outline(left, right, backdrop, tmp_path):
    pixels = np.zeros((12, 12, 2), np.uint8)
    pixels[3:9, 2:6], pixels[3:9, 6:10] = (left, 255), (right, 255)
    Image.fromarray(pixels).save(tmp_path / "icon.png")
    expected = np.where(pixels[..., 1], pixels[..., 0], backdrop)
    np.testing.assert_array_equal(load(tmp_path)[0, ..., 0], expected)
    assert load(tmp_path, ImageFormat(12, 1))[0, 0, 0, 0] == 255  # as older models saw it


def test_an_alpha_channel_of_zeros_hides_nothing():
    np.testing.assert_array_equal(load(np.dstack([RGB, 0 * RGB[..., 0]])[None])[0], RGB)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    "chunk",
    [
        (b"eXIf", b"some text"),
        (b"tEXt", b"Comment\0wrong checksum", 0),
        (b"iCCP", b"profile\0\7unknown compression"),
        (b"zTXt", b"Comment\0\0" + zlib.compress(bytes(5_000_000))),
        (b"pHYs", b"short"),
        (b"tEXt", b"Raw profile type exif\0\nexif\n4\nnot hex"),
    ],
    ids=lambda chunk: chunk[0].decode(),
)
def test_broken_metadata_does_not_stop_a_png(chunk, late, tmp_path):
    chunks = list(pixel_chunks(RGB))
    chunks.insert(1 + late, chunk)
    (tmp_path / "image.png").write_bytes(png(*chunks))
    np.testing.assert_array_equal(load(tmp_path)[0], RGB)
    assert open_source(tmp_path, labeled=False).native_format().shape == RGB.shape


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("marker", "data"),
    [
        (0xE0, b"JFIF\0"),
        (0xE1, b"Exif\0\0some text"),
        (0xE1, b"Exif\0\0II*\0\xff\xff\xff\x7f"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"MPF\0II*\0\x08\0\0\0\x09"),
        (0xED, b"Photoshop 3.0\08BIM\x04"),
    ],
)
def test_broken_metadata_does_not_stop_a_jpeg(marker, data, tmp_path):
    Image.fromarray(RGB).save(sound := io.BytesIO(), "JPEG")
    segment = struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8" + segment + sound.getvalue()[2:])
    np.testing.assert_array_equal(load(tmp_path)[0], Image.open(sound))


def test_an_iphone_photo_opens_upright(tmp_path):
    import pillow_heif

    pixels, exif = np.zeros((64, 64, 3), np.uint8), Image.Exif()
    pixels[:32, :, 0], exif[0x0112] = 255, 6
    photo = pillow_heif.from_bytes("RGB", (64, 64), pixels.tobytes())
    photo.save(tmp_path / "IMG_0001.HEIC", quality=-1, chroma=444, exif=exif.tobytes())
    found = load(tmp_path, replace(COLOUR, size=64))[0]
    np.testing.assert_allclose(found, np.rot90(pixels, -1), atol=4)


@pytest.mark.parametrize("planes", [RGB, np.dstack([RGB, np.full((12, 12), 255, np.uint8)])])
def test_one_channels_first_image_is_not_several_grey_ones(planes):
    planes = planes.transpose(2, 0, 1)
    with pytest.raises(InputError, match=r"channels first.*x\.transpose\(1, 2, 0\)"):
        load(planes)
    assert len(load(planes[..., None])) == len(load(planes, ImageFormat(12, 1))) == len(planes)


VECTORS = RNG.integers(-100, 100, (5, 16)).astype(np.float32) / 8  # exact in bfloat16


@pytest.mark.parametrize("axes", [(16,), (16, 1, 1), (1, 16), (1, 1, 16), (16, 1)])
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_embeddings_may_have_spare_axes_and_any_float_type(axes, dtype, tmp_path):
    np.savez(tmp_path / "x.npz", embeddings=(x := VECTORS.reshape(5, *axes).astype(dtype)))
    for given_as in (x, jnp.asarray(x), tmp_path / "x.npz"):
        np.testing.assert_array_equal(load(given_as, None), VECTORS, strict=True)


def test_token_sequences_are_not_taken_for_images():
    with pytest.raises(InputError, match="one vector for each image"):
        array_store(np.zeros((5, 17, 8)), embeddings=True)


@pytest.mark.slow
def test_pytorchs_tensors_are_read_by_its_conventions():
    torch = pytest.importorskip("torch")
    vectors = torch.tensor(VECTORS, dtype=torch.bfloat16, requires_grad=True)
    np.testing.assert_array_equal(load(vectors[..., None, None], None), VECTORS)
    image = torch.from_numpy(RGB).permute(2, 0, 1)
    for tensor in (image, image[None] / 255, image.permute(1, 2, 0)):
        np.testing.assert_array_equal(load(tensor), RGB[None])


NARROW = {
    "a mask": (GREYS > 127).astype(np.int32),
    "counts to 16": GREYS.astype(np.uint16) // 15 * 16 // 17,
    "counts as floats": (GREYS // 16).astype(np.float32),
    "a narrow band": GREYS.astype(np.int32) // 32 + 200,
    "tiny floats": GREYS * np.float32(1e-9),
}


@pytest.mark.parametrize("name", NARROW)
def test_narrow_values_fill_the_scale(name, tmp_path):
    stack = NARROW[name]
    expected = (stack - stack.min()) / np.ptp(stack) * 255
    format = fitted(stack, stack)
    assert_shows(found := load(stack, format), expected, levels=200)
    np.testing.assert_array_equal(load(files(tmp_path / "deep", stack), format), found)
    np.testing.assert_array_equal(load(stack[3:4], format), found[3:4])
    assert_shows(load(stack, ImageFormat(12, 1, adaptive=True)), expected, levels=200)  # to embed
    if name != "tiny floats":
        np.testing.assert_array_equal(load(stack.astype(np.uint8), format), found)
    with pytest.raises(InputError, match="have 8 bits"):
        load(GREYS, format)


def test_older_models_and_runs_keep_narrow_values_as_they_are():
    for name, levels in {"counts to 16": (0, 255), "tiny floats": (0, 1)}.items():
        source = open_source(NARROW[name], labeled=False)
        format = with_levels(ImageFormat(12, 1), source, source, stretch=False)
        assert format.levels == levels
        np.testing.assert_array_equal(load(source, format)[..., 0], np.rint(NARROW[name]))


@pytest.mark.parametrize("pool", [GREYS, DEPTHS["8 bits in 32"]])
def test_dark_labeled_images_beside_an_ordinary_pool_are_ordinary(pool):
    assert fitted(NARROW["counts to 16"], pool).levels == (0, 255)
