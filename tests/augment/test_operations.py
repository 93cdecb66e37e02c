"""RandAugment's operations, their dealing and cutout, against Pillow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from scipy import stats

from jaxossl.augment import operations, randaugment


def affine(*coefficients):
    return lambda image: image.transform(image.size, Image.Transform.AFFINE, coefficients)


ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "colour": ImageEnhance.Color,
    "contrast": ImageEnhance.Contrast,
    "sharpness": ImageEnhance.Sharpness,
}
PILLOW = {
    "brightness": lambda image, v: ImageEnhance.Brightness(image).enhance(v),
    "colour": lambda image, v: ImageEnhance.Color(image).enhance(v),
    "contrast": lambda image, v: ImageEnhance.Contrast(image).enhance(v),
    "sharpness": lambda image, v: ImageEnhance.Sharpness(image).enhance(v),
    "posterize": ImageOps.posterize,
    "solarize": ImageOps.solarize,
    "degrees": lambda image, v: image.rotate(v),
    "shear_x": lambda image, v: affine(1, v, 0, 0, 1, 0)(image),
    "shear_y": lambda image, v: affine(1, 0, 0, v, 1, 0)(image),
    "translate_x": lambda image, v: affine(1, 0, v, 0, 1, 0)(image),
    "translate_y": lambda image, v: affine(1, 0, 0, 0, 1, v)(image),
}
GEOMETRIC = ["degrees", "shear_x", "shear_y", "translate_x", "translate_y"]
COUNT = 36


def to_image(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def with_pillow(operation, pixels, *values):
    rows = zip(pixels, *(np.asarray(v).tolist() for v in values), strict=True)
    return np.stack([np.atleast_3d(operation(to_image(row), *rest)) for row, *rest in rows])


def mixed_batch(side, channels):
    """Random, dull, nearly binary and constant images."""
    pixels = np.random.default_rng(side).integers(0, 256, (COUNT, side, side, channels), np.uint8)
    pixels[1::4] = 90 + pixels[1::4] // 10
    pixels[2::4] *= pixels[2::4] > 200
    pixels[3::8] = pixels[3::8, :1, :1]
    return pixels


@pytest.fixture(
    params=[(8, 1), (32, 3), pytest.param((224, 3), marks=pytest.mark.slow)],
    ids=str,
    scope="module",
)
def pixels(request):
    return mixed_batch(*request.param)


def both_kinds_of_level(side):
    uniform = (np.arange(COUNT // 2, dtype=np.float32) + 0.37) / (COUNT // 2)
    kinds = randaugment.stepped_levels, randaugment.uniform_levels
    return jax.tree.map(lambda *parts: np.concatenate(parts), *(k(uniform, side) for k in kinds))


@pytest.mark.parametrize("name", ENHANCERS)
def test_blends_are_pillows_blends_truncated(pixels, name):
    factor = both_kinds_of_level(pixels.shape[1]).factor.astype(np.float32)
    anchor = np.float32(with_pillow(lambda image: ENHANCERS[name](image).degenerate, pixels))
    blend = np.clip(anchor + factor[:, None, None, None] * (pixels - anchor), 0, 255)

    def assert_truncates(actual, real):
        # A compiler may fuse the multiplication and the addition, which moves a rare value.
        error = abs(np.asarray(actual) - np.floor(real))
        assert error.max() <= 1
        assert error.mean() < 2e-3

    assert_truncates(jax.jit(getattr(operations, name))(pixels, factor), blend)
    # This shows that `blend` is Pillow's own. Pillow truncates it up to 13.0 and rounds it since.
    rounds = PILLOW["brightness"](Image.new("L", (1, 1), 1), 0.75).getpixel((0, 0)) == 1
    assert_truncates(with_pillow(PILLOW[name], pixels, factor), blend + 0.5 * rounds)


@pytest.mark.parametrize(("name", "unit"), [("posterize", "bits"), ("solarize", "threshold")])
def test_posterize_and_solarize_match_pillow(pixels, name, unit):
    values = getattr(both_kinds_of_level(pixels.shape[1]), unit)
    actual = jax.jit(getattr(operations, name))(pixels, values)
    np.testing.assert_array_equal(actual, with_pillow(PILLOW[name], pixels, values))


@pytest.mark.parametrize("name", GEOMETRIC)
def test_geometric_operations_match_pillow(pixels, name):
    levels = both_kinds_of_level(pixels.shape[1])
    values = {"de": levels.degrees, "sh": levels.shear, "tr": levels.shift}[name[:2]]
    amounts = {other: np.float32(values * (other == name)) for other in GEOMETRIC}
    actual = jax.jit(operations.warp)(pixels, **amounts)
    wrong = np.mean(actual != with_pillow(PILLOW[name], pixels, amounts[name]))
    # Pillow's sines are float64, which moves a rare source pixel in a large rotated image.
    assert wrong <= (1e-4 if name == "degrees" and pixels.shape[1] > 32 else 0)


@pytest.mark.parametrize(("side", "channels"), [(8, 1), (17, 1), (32, 3), (224, 1)])
def test_equalize_matches_pillow(side, channels):
    pixels = mixed_batch(side, channels)[:8]
    actual = jax.jit(operations.equalize)(pixels)
    np.testing.assert_array_equal(actual, with_pillow(ImageOps.equalize, pixels))


def test_autocontrast_is_one_above_pillow_only_where_the_division_is_exact(pixels):
    actual = np.asarray(jax.jit(operations.autocontrast)(pixels), int)
    error = actual - with_pillow(ImageOps.autocontrast, pixels)
    values = pixels.astype(int) - pixels.min((1, 2), keepdims=True)
    span = values.max((1, 2), keepdims=True)
    exact = (span > 0) & (255 * values % np.maximum(span, 1) == 0)
    assert np.all((error == 0) | (exact & (error == 1)))


def test_stepped_levels_are_the_published_ones():
    levels = randaugment.stepped_levels((np.arange(18) + 0.5) / 18, 32)
    pairs = [(v, sign) for v in range(1, 10) for sign in (1, -1)]
    expected = [
        (
            0.05 + 0.09 * v,
            4 + int(0.4 * v),
            256 - int(25.6 * v),
            3 * v * s,
            0.03 * v * s,
            (v - 1) * s,
        )
        for v, s in pairs
    ]
    np.testing.assert_allclose(np.transpose(levels), expected, rtol=1e-6)


@pytest.mark.parametrize(("count", "chance"), [(1, 1.0), (5, 0.5), (17, 1.0)])
def test_each_image_gets_each_operation_equally_often(count, chance):
    rng = np.random.default_rng(0)
    pixels = (40 + 170 * rng.random((count, 24, 24, 3)) ** 2).astype(np.uint8)
    share, slots = randaugment.slot_counts(count, chance)
    amounts = [0.5, 0.5, 0.5, 0.5, 4, 128, 20, 0.25, 0.25, 3, 3]
    rows = np.ones((slots // share, share), np.float32)
    levels = randaugment.Levels(0.5 * rows, 4 * rows, 128 * rows, 20 * rows, 0.25 * rows, 3 * rows)
    candidates = [
        pixels,
        *(with_pillow(f, pixels) for f in (ImageOps.autocontrast, ImageOps.equalize)),
    ]
    for operation, amount in zip(PILLOW.values(), amounts, strict=True):
        candidates.append(with_pillow(operation, pixels, [amount] * count))
    candidates = np.array(candidates, np.int16)

    deal, trials = jax.jit(randaugment.apply_operations), 560
    tally = np.zeros((count, 14))
    for _ in range(trials):
        dealt = np.asarray(deal(pixels, rng.random(slots, np.float32), levels))
        matches = abs(candidates - dealt).reshape(14, count, -1).max(axis=2) <= 1
        assert np.all(matches.sum(axis=0) == 1)
        tally += matches.T

    odds = np.full(14, chance / 14) + (1 - chance) * (np.arange(14) == 0)
    assert stats.chisquare(tally, trials * odds, axis=1).pvalue.min() > 1e-4


def test_cutout_paints_the_rectangle_that_pillow_draws(pixels):
    side, rng = pixels.shape[1], np.random.default_rng(0)
    centre = np.float32(side * rng.random((2, COUNT)))
    size = np.float32(np.where(np.arange(COUNT) % 2, 1, rng.random(COUNT)) * side / 2)

    def cutout(image, y, x, n):
        left, top = int(max(0, x - n / 2)), int(max(0, y - n / 2))
        box = left, top, int(min(side, left + n)), int(min(side, top + n))
        ImageDraw.Draw(image).rectangle(box, "#7f7f7f")
        return image

    actual = jax.jit(randaugment.paint_square)(pixels, centre, size, jnp.uint8(127))
    np.testing.assert_array_equal(actual, with_pillow(cutout, pixels, *centre, size))
