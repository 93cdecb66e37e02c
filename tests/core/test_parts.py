"""Optimisers, schedules, sampling, backbones, symmetry and storage."""

import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits, load_sample_image

from jaxossl import InputError, storage
from jaxossl.augment.symmetry import may_mirror, use_of_turns
from jaxossl.methods import Stream, optimizers
from jaxossl.models.backbones import build_backbone
from jaxossl.models.tiles import map_batches
from jaxossl.training.schedule import stage_steps, steps_for_images
from jaxossl.training.table import Sampler


def test_sgd_follows_pytorchs_update():
    rng = np.random.default_rng(0)
    params = {"kernel": rng.normal(size=(3, 2)), "bias": rng.normal(size=2)}
    optimizer = optimizers.sgd(0.1, 0.01)(10)
    ours, state = params, optimizer.init(params)
    velocity = dict.fromkeys(params, 0)
    for step in range(5):
        gradients = {name: rng.normal(size=value.shape) for name, value in params.items()}
        updates, state = optimizer.update(gradients, state, ours)
        ours = optax.apply_updates(ours, updates)
        g = gradients | {"kernel": gradients["kernel"] + 0.01 * params["kernel"]}
        velocity = {name: 0.9 * velocity[name] + g[name] for name in g}
        rate = 0.1 * np.cos(7 * np.pi * step / 160)
        params = {name: params[name] - rate * (g[name] + 0.9 * velocity[name]) for name in g}
    for name in params:
        np.testing.assert_allclose(ours[name], params[name], atol=1e-5)


def test_muon_rescales_a_kernel_and_steps_along_the_orthogonalised_gradient():
    rng = np.random.default_rng(0)
    kernel, gradient = rng.normal(size=(2, 3, 3, 8, 16)).astype(np.float32)
    optimizer = optimizers.muon(1.0)(100)
    updates, _ = jax.jit(optimizer.update)([gradient], optimizer.init([kernel]), [kernel])
    step = (4 * kernel / np.linalg.norm(kernel) - kernel - updates[0]).reshape(72, 16) / 0.1
    left, _, right = np.linalg.svd(gradient.reshape(72, 16), full_matrices=False)
    in_singular_basis = left.T @ step @ right.T
    np.testing.assert_allclose(in_singular_basis, np.eye(16), atol=0.35)
    np.testing.assert_allclose(
        in_singular_basis - np.diag(in_singular_basis.diagonal()), 0, atol=1e-3
    )


@given(
    st.lists(st.tuples(st.floats(0.01, 5), st.integers(1, 60)), min_size=1, max_size=4),
    st.integers(4, 5000),
)
def test_stages_share_all_steps_and_keep_their_floors(shapes, steps):
    stages = [SimpleNamespace(share=share, floor=floor, ceiling=np.inf) for share, floor in shapes]
    lengths = stage_steps(stages, steps)
    assert sum(lengths) == steps and min(lengths) >= 1
    if steps >= sum(stage.floor for stage in stages):
        assert all(n >= stage.floor for n, stage in zip(lengths, stages, strict=True))


def test_a_budget_of_images_allows_for_floors():
    light = SimpleNamespace(share=0.01, floor=100, ceiling=np.inf, images_per_step=10)
    heavy = SimpleNamespace(share=0.99, floor=1, ceiling=np.inf, images_per_step=100)
    assert steps_for_images([light, heavy], 21_000) == 100 + 200


def test_rows_are_drawn_by_weight_and_from_the_pool_while_a_source_is_empty():
    memory = {
        "kept": np.array([0, 1, 3, 0.0]),
        "none": np.zeros(4),
        "pool": np.array([0, 0, 0, 1.0]),
    }
    sampler = Sampler((Stream("kept", 100, {}), Stream("none", 5, {})), memory, (0,))
    kept, none = sampler.draw(0, 50)
    np.testing.assert_allclose(np.bincount(kept.ravel()) / 5000, [0, 0.25, 0.75], atol=0.02)
    assert (none == 3).all()
    np.testing.assert_array_equal(sampler.draw(7, 1)[0][0], kept[7])


def shapes_of(name, side):
    image = jnp.zeros((1, side, side, 3))
    return jax.eval_shape(build_backbone(name).init_with_output, jax.random.key(0), image)


def test_wrn_28_2_has_the_published_size():
    _, variables = shapes_of("wrn-28-2", 32)
    head = 128 * 10 + 10
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) + head == 1_467_610


@pytest.mark.parametrize("side", [8, 21, 96])
@pytest.mark.parametrize(("name", "width"), [("small", 128), ("paf-cnn", 128), ("wrn-16-4-b", 256)])
def test_backbones_take_any_size(name, width, side):
    assert shapes_of(name, side)[0].shape == (1, width)


def test_symmetry_is_read_from_the_pixels():
    rng, digits = np.random.default_rng(0), load_digits()
    glyphs, labels = np.uint8(15 * digits.images[:800, ..., None]), digits.target[:800]
    assert not may_mirror(glyphs, glyphs[:60], labels[:60])
    assert use_of_turns(glyphs, glyphs[:60], labels[:60]) == "predict"

    photo = load_sample_image("china.jpg")
    corners = rng.integers(400, size=(400, 2))
    patches = np.stack(
        [np.rot90(photo[y : y + 12, x : x + 12], rng.integers(4)) for y, x in corners]
    )
    assert may_mirror(patches, patches[:60], np.arange(60) % 3)
    assert use_of_turns(patches, patches[:60], np.arange(60) % 3) == "augment"


def test_no_mirroring_where_it_swaps_two_classes():
    threes = np.uint8(15 * load_digits().images[load_digits().target == 3, ..., None])
    labels = np.arange(len(threes)) % 2
    images = np.where(labels[:, None, None, None], threes[:, :, ::-1], threes)
    assert not may_mirror(images, images[:20], labels[:20])


def test_no_turning_where_it_swaps_classes():
    fours = np.uint8(15 * load_digits().images[load_digits().target == 4, ..., None])
    labels = np.arange(3 * len(fours)) % 4
    copies = np.tile(fours, (3, 1, 1, 1))
    images = np.stack([np.rot90(image, label) for image, label in zip(copies, labels, strict=True)])
    assert use_of_turns(images, images[:20], labels[:20]) == "none"


def test_a_stored_file_cannot_name_arbitrary_code(tmp_path):
    description = json.dumps({"class": "subprocess.Popen", "fields": {"args": "true"}}).encode()
    safetensors.numpy.save_file({"json": np.frombuffer(description, np.uint8)}, tmp_path / "model")
    with pytest.raises(InputError, match="damaged or was not written by"):
        storage.load(tmp_path / "model")


@pytest.mark.parametrize(("passes", "size"), [(1, 128), (4, 32), (1000, 8)])
def test_a_tile_shrinks_with_the_passes_that_each_image_takes(passes, size):
    def first_pixel_and_size(images, tile):
        return images[:, 0, 0, 0], jnp.full(len(images), len(images))

    images, rows = np.ones((150, 32, 32, 1), np.float32).cumsum(0), np.arange(150)
    pixels, sizes = map_batches(first_pixel_and_size, images.__getitem__, rows, passes=passes)
    np.testing.assert_array_equal(pixels, rows + 1)
    assert set(sizes) == {size}
