"""What every view promises, and the distribution of each."""

import colorsys
import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy import ndimage, stats

from jaxossl import augment
from jaxossl.augment import colour, geometry
from jaxossl.errors import InputError

KEY = jax.random.key(0)
VIEWS = {
    name: getattr(augment, name)
    for name in ["flip", "weak", "affine", "jitter", "colour_jitter", "contrastive", "cutout"]
} | {name: functools.partial(augment.strong, policy=name) for name in ["fixmatch", "usb", "sieve"]}


def run(view, images, mirror=False, **options):
    bound = functools.partial(view, mirror=mirror, **options)
    return np.asarray(jax.jit(bound)(KEY, images))


def noise(count, side, channels):
    return (
        np.random.default_rng(0).integers(0, 256, (count, side, side, channels)).astype("f4") / 255
    )


def copies(image, count):
    return np.repeat(np.atleast_3d(image)[None], count, axis=0).astype(np.float32)


def coordinates(count, side):
    """Images whose first two channels are each pixel's row and column."""
    return copies(np.dstack([*np.indices((side, side)), np.zeros((side, side))]), count)


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("shape", [(1, 8, 1), (3, 224, 3), (33, 9, 3)], ids=str)
@pytest.mark.slow
def test_views_keep_shape_type_and_range_and_depend_only_on_the_key(name, shape):
    images = np.clip(3 * noise(*shape) - 1, 0, 1)
    view = jax.jit(functools.partial(VIEWS[name], mirror=True))
    outputs = np.stack([view(jax.random.key(seed), images) for seed in [*range(12), 0]])
    assert outputs.shape[1:] == images.shape
    assert outputs.dtype == np.float32
    assert 0 <= outputs.min() <= outputs.max() <= 1
    np.testing.assert_array_equal(outputs[0], outputs[-1])
    assert np.any(outputs != outputs[0])


@pytest.mark.parametrize("name", ["flip", "weak", "affine", "jitter", "contrastive", "sieve"])
@pytest.mark.parametrize("mirror", [False, True])
def test_half_the_images_are_flipped_with_mirror_and_none_without(name, mirror):
    stripes = np.zeros((16, 16))
    stripes[:, :8] = 0.2 + 0.2 * np.arange(8) / 8
    images = copies(stripes, 600)
    options = {"area": (0.9, 1)} if name == "contrastive" else {}
    out = run(VIEWS[name], images, mirror, **options)
    assert 0 <= out.min() <= out.max() <= 1
    if name == "sieve":  # drop the grey square, and the images that Solarize turned white
        out = np.where(abs(out - 127 / 255) < 1e-4, 0, out)
        out = out[out.min((1, 2, 3)) < 0.5]
    lean = out[:, :, :8].sum((1, 2, 3)) - out[:, :, 8:].sum((1, 2, 3))
    flipped = np.mean(lean < 0)
    # A strong view can push a half out of the frame or invert it.
    assert abs(flipped - 0.5) < 0.08 if mirror else flipped <= (0.1 if name == "sieve" else 0)


@pytest.mark.parametrize(
    ("side", "shift", "reach", "padding"),
    [(32, 1 / 8, 4, "reflect"), (32, 1 / 16, 2, "zero"), (8, 0.01, 1, "reflect")],
)
def test_weak_is_a_uniform_crop_of_the_padded_image_or_its_mirror(side, shift, reach, padding):
    image = noise(1, side, 1)[0] - 0.5  # whitened images pass unclipped
    out = run(augment.weak, copies(image, 2000), True, shift=shift, padding=padding)
    mode = {"reflect": "reflect", "zero": "constant"}[padding]
    padded, span = np.pad(image[..., 0], reach, mode), range(2 * reach + 1)
    crops = [
        padded[y : y + side, x : x + side][:, ::s] for y in span for x in span for s in (1, -1)
    ]
    index = {crop.tobytes(): number for number, crop in enumerate(crops)}
    tally = np.bincount([index[view.tobytes()] for view in out], minlength=len(crops))
    assert stats.chisquare(tally).pvalue > 1e-3


def test_affine_is_bilinear_with_the_edge_repeated_and_stays_in_its_ranges():
    images = coordinates(200, 16)
    images[..., 2:] = noise(200, 16, 1)
    out = run(augment.affine, images)
    for image, view in zip(images, out, strict=True):
        expected = ndimage.map_coordinates(
            image[..., 2], [view[..., 0], view[..., 1]], order=1, mode="nearest"
        )
        np.testing.assert_allclose(view[..., 2], expected, atol=1e-5)

    shift = out[:, 7:9, 7:9, :2].mean((1, 2)) - 7.5
    row_step, column_step = (out[:, 7, 8, :2] - out[:, 7, 7, :2]).T
    degrees = np.degrees(np.arctan2(row_step, column_step))
    zoom = np.log(np.hypot(row_step, column_step))
    for values, limit in [(shift, 0.08 * 16), (degrees, 12), (zoom, np.log(1.12))]:
        np.testing.assert_allclose([values.min(), values.max()], [-limit, limit], rtol=0.08)


def test_affine_at_strength_zero_changes_nothing():
    images = noise(2, 9, 1)
    np.testing.assert_allclose(run(augment.affine, images, strength=0), images, atol=1e-6)


def test_resized_crop_matches_pillows_resize_of_the_same_box():
    images = noise(20, 16, 1)
    draws = np.random.default_rng(1).random((5, 20), np.float32)
    out = jax.jit(lambda d, x: geometry.resized_crop_by(d, x, False, (0.08, 0.75)))(draws, images)
    for image, view, (size, shape, y, x, _) in zip(images, np.asarray(out), draws.T, strict=True):
        area, aspect = 256 * (0.08 + 0.67 * size), (4 / 3) ** (2 * shape - 1)
        width, height = np.sqrt(area * aspect), np.sqrt(area / aspect)
        left, top = x * (16 - width), y * (16 - height)
        box = left, top, left + width, top + height
        expected = Image.fromarray(image[..., 0]).resize((16, 16), Image.Resampling.BILINEAR, box)
        np.testing.assert_allclose(view[..., 0], expected, atol=1e-4)


def test_contrastive_jitters_four_in_five_greys_one_in_five_and_can_leave_the_flip_out():
    image = 0.3 + 0.4 * noise(1, 8, 3)[0]
    out = run(augment.contrastive, copies(image, 2000), True, area=(1, 1), flip=False)
    grey = np.ptp(out, axis=-1).max((1, 2)) < 1e-6
    unchanged = abs(out - image).max((1, 2, 3)) < 1e-5
    assert grey.mean() == pytest.approx(0.2, abs=0.03)
    assert unchanged[~grey].mean() == pytest.approx(0.2, abs=0.03)


ADJUST = jax.jit(colour.adjust_colours)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    arrays(np.uint8, (1, 3, 3, 3)),
    arrays(np.float32, (4, 1), elements=st.floats(-0.5, 0.5, width=32)),
)
def test_colour_adjustments_match_a_float64_loop_through_hsv(pixels, changes):
    brightness, contrast, saturation, hue = changes[:, 0].tolist()
    luma = np.array([0.299, 0.587, 0.114])
    rgb = np.clip(pixels.reshape(-1, 3) / 255 * (1 + brightness), 0, 1)
    rgb = np.clip((1 + contrast) * rgb - contrast * (rgb @ luma).mean(), 0, 1)
    rgb = np.clip((1 + saturation) * rgb - saturation * (rgb @ luma)[:, None], 0, 1)
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in rgb]
    expected = [colorsys.hsv_to_rgb((h + hue + 1) % 1, s, v) for h, s, v in hsv]
    actual = ADJUST(pixels.astype(np.float32) / 255, changes)
    np.testing.assert_allclose(np.reshape(actual, (-1, 3)), expected, atol=1e-5)


def test_jitter_changes_even_black_white_and_binary_images_but_only_slightly():
    images = np.concatenate(
        [copies(x, 300) for x in (np.zeros((8, 8)), np.ones((8, 8)), np.eye(8))]
    )
    change = abs(run(augment.jitter, images) - images).max((1, 2, 3))
    assert change.min() > 0
    assert change.max() < 0.25


def test_sieves_square_has_a_quarter_of_the_area_times_a_uniform_number():
    out = run(augment.strong, np.zeros((1400, 32, 32, 1), np.float32), policy="sieve")
    painted = abs(out[..., 0] - 127 / 255) < 1e-4
    whole = ~painted[:, -1].any(axis=1) & ~painted[:, :, -1].any(axis=1)
    height, width = painted.any(axis=2).sum(axis=1), painted.any(axis=1).sum(axis=1)
    np.testing.assert_array_equal(height[whole], width[whole])
    assert height.max() == 16
    # The larger extent is cut short only in the bottom right corner.
    assert np.mean(np.maximum(height, width) ** 2) == pytest.approx(128, rel=0.08)


def test_gaussian_noise_has_the_given_spread():
    out = run(augment.gaussian_noise, np.zeros((50, 8, 8, 3), np.float32), std=0.3)
    assert stats.kstest(out.ravel() / 0.3, stats.norm.cdf).pvalue > 1e-3


def test_rotations_are_anticlockwise_as_in_pillow():
    images = noise(6, 5, 1)

    def pillow(rows, quarters):
        pairs = zip(rows, quarters, strict=True)
        return [np.atleast_3d(Image.fromarray(x[..., 0]).rotate(90 * int(t))) for x, t in pairs]

    angles = np.array([0, 1, 2, 3, 5, -1])
    np.testing.assert_array_equal(jax.jit(augment.rotate)(images, angles), pillow(images, angles))
    rotated, labels = jax.jit(augment.all_rotations)(images)
    np.testing.assert_array_equal(labels, np.repeat(range(4), 6))
    np.testing.assert_array_equal(rotated, pillow([*images] * 4, labels))
    images = noise(40, 5, 1)
    rotated, labels = jax.jit(augment.random_rotations)(KEY, images)
    assert set(labels.tolist()) == {0, 1, 2, 3}
    np.testing.assert_array_equal(rotated, pillow(images, labels))
    assert (augment.turn, augment.all_turns) == (augment.rotate, augment.all_rotations)


def test_misspelled_options_suggest_the_right_name():
    with pytest.raises(InputError, match="Did you mean 'fixmatch'"):
        run(augment.strong, noise(1, 8, 1), policy="fixmach")
    with pytest.raises(InputError, match="Did you mean 'zero'"):
        run(augment.weak, noise(1, 8, 1), padding="zeros")


SHARDED = """
import functools, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxossl import augment

assert jax.device_count() == 4
rows = NamedSharding(Mesh(np.array(jax.devices()), "batch"), PartitionSpec("batch"))
images = np.random.default_rng(0).random((32, 16, 16, 3), np.float32)
for view in augment.weak, augment.affine, augment.jitter, augment.contrastive, augment.strong:
    run = jax.jit(functools.partial(view, jax.random.key(0), mirror=True))
    np.testing.assert_allclose(run(jax.device_put(images, rows)), run(images), atol=1e-5)
"""


@pytest.mark.slow
def test_sharding_the_batch_does_not_change_the_views():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", SHARDED], env=environment, check=True)
