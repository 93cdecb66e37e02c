import json
import socket

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import scipy.special

from jaxossl import storage
from jaxossl.data import ImageFormat
from jaxossl.errors import InputError
from jaxossl.models.pretrained import load_pretrained
from jaxossl.models.resnet import ResNet
from tests.pretrained.tiny import DEPTH, GRID, HEADS, PATCH, write_dinov2

SIZE = GRID * PATCH


def dinov2_by_loops(weights, image):
    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    stem = "embeddings.patch_embeddings.projection"
    tokens = [weights["embeddings.cls_token"][0, 0]]
    for top in range(0, SIZE, PATCH):
        for left in range(0, SIZE, PATCH):
            patch = image[top : top + PATCH, left : left + PATCH]
            token = np.einsum("ochw,hwc->o", weights[f"{stem}.weight"], patch)
            tokens.append(token + weights[f"{stem}.bias"])
    x = np.array(tokens) + weights["embeddings.position_embeddings"][0]
    for block in (f"encoder.layer.{index}." for index in range(DEPTH)):
        y = norm(x, block + "norm1")
        parts = [linear(y, f"{block}attention.attention.{n}") for n in ("query", "key", "value")]
        heads = [
            scipy.special.softmax(q @ k.T / np.sqrt(q.shape[1]), axis=1) @ v
            for q, k, v in zip(*(np.hsplit(part, HEADS) for part in parts), strict=True)
        ]
        y = linear(np.hstack(heads), block + "attention.output.dense")
        x = x + y * weights[block + "layer_scale1.lambda1"]
        y = linear(norm(x, block + "norm2"), block + "mlp.fc1")
        y = linear(y * scipy.special.ndtr(y), block + "mlp.fc2")
        x = x + y * weights[block + "layer_scale2.lambda1"]
    return norm(x, "layernorm")[0]


def test_a_stored_dinov2_matches_plain_loops(tmp_path):
    weights = write_dinov2(tmp_path)
    pretrained = load_pretrained(tmp_path, SIZE)
    storage.save((pretrained.backbone, pretrained.variables), tmp_path / "stored")
    backbone, variables = storage.load(tmp_path / "stored")
    images = np.random.default_rng(0).normal(size=(2, SIZE, SIZE, 3))
    expected = [dinov2_by_loops(weights, image) for image in images]
    actual = jax.jit(backbone.apply)(variables, images.astype("f4"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_in_bfloat16_every_weight_gets_a_float32_gradient(tmp_path):
    write_dinov2(tmp_path)
    pretrained = load_pretrained(tmp_path, 18)  # another grid, and not a whole number of patches
    images = np.random.default_rng(0).normal(size=(2, 18, 18, 3)).astype(jnp.bfloat16)

    def loss(variables):
        features = pretrained.backbone.apply(variables, images, True)
        assert features.dtype == jnp.bfloat16
        return (features.astype("f4") ** 3).sum()

    gradients = jax.jit(jax.grad(loss))(pretrained.variables)
    for path, gradient in jax.tree.leaves_with_path(jax.device_get(gradients)):
        assert gradient.dtype == np.float32 and np.isfinite(gradient).all()
        # Softmax ignores the keys' bias.
        assert gradient.any() or "['key']['bias']" in jax.tree_util.keystr(path)


@pytest.mark.parametrize(
    ("resnet", "parameters", "features"),
    # torchvision's 11,689,512 and 25,557,032, less the classifier
    [
        (ResNet(18), 11_176_512, 512),
        (ResNet(50), 23_508_032, 2048),
        (ResNet(18, small_stem=True), 11_176_512 - (49 - 9) * 3 * 64, 512),
    ],
)
def test_resnets_have_the_published_size_and_keep_the_dtype(resnet, parameters, features):
    images = jax.ShapeDtypeStruct((2, 32, 32, 3), jnp.bfloat16)
    output, variables = jax.eval_shape(
        lambda x: resnet.init_with_output(jax.random.key(0), x, True), images
    )
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == parameters
    assert (output.shape, output.dtype) == ((2, features), jnp.bfloat16)


def test_the_publishers_preprocessing_is_read(tmp_path):
    write_dinov2(tmp_path)
    settings = {
        "size": {"shortest_edge": 16},
        "do_center_crop": True,
        "crop_size": {"height": 12, "width": 12},
        "image_mean": [0.25, 0.5, 0.75],
        "image_std": [1, 2, 4],
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    pretrained = load_pretrained(tmp_path)
    assert pretrained.as_published().format == ImageFormat(12, 3, 0.75)
    assert (list(pretrained.mean), list(pretrained.std)) == ([0.25, 0.5, 0.75], [1, 2, 4])


@pytest.mark.parametrize(
    ("switches", "expected"),
    [
        ({}, (51 / 255 - 0.25) / 2),
        ({"do_normalize": False}, 51 / 255),
        ({"do_normalize": False, "image_mean": None, "image_std": None}, 51 / 255),
        ({"do_rescale": False}, (51 - 0.25) / 2),
        ({"do_rescale": False, "do_normalize": False}, 51),
        ({"rescale_factor": 1 / 127.5}, (51 / 127.5 - 0.25) / 2),
        ({"rescale_factor": 1 / 127.5, "rescale_offset": True}, (51 / 127.5 - 1 - 0.25) / 2),
    ],
)
def test_a_pixel_is_scaled_as_the_preprocessors_switches_say(tmp_path, switches, expected):
    write_dinov2(tmp_path)
    settings = {"size": 12, "image_mean": [0.25] * 3, "image_std": 2} | switches
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    pretrained = load_pretrained(tmp_path)
    scaled = (51 / 255 - pretrained.mean) / pretrained.std
    np.testing.assert_allclose(scaled, [expected] * 3, rtol=1e-5, strict=False)


def test_pixels_past_the_last_whole_patch_count(tmp_path):
    write_dinov2(tmp_path)
    pretrained, images = load_pretrained(tmp_path, 15), np.zeros((2, 15, 15, 3), np.float32)
    images[1, 12:, 12:] = 1
    for loaded, is_seen in ((pretrained, True), (pretrained.as_published(), False)):
        plain, marked = jax.jit(loaded.backbone.apply)(loaded.variables, images)
        assert (np.abs(plain - marked).max() > 1e-3) == is_seen


def test_weights_saved_in_bfloat16_load_as_float32(tmp_path):
    halved = {name: value.astype(jnp.bfloat16) for name, value in write_dinov2(tmp_path).items()}
    safetensors.numpy.save_file(halved, tmp_path / "model.safetensors")
    token = load_pretrained(tmp_path, SIZE).variables["params"]["class_token"]
    assert token.dtype == np.float32
    np.testing.assert_array_equal(token, halved["embeddings.cls_token"][0, 0].astype("f4"))


@pytest.mark.parametrize(
    ("changes", "size", "message"),
    [
        ({"model_type": "clip"}, SIZE, "'clip' that jaxossl cannot load"),
        ({"use_swiglu_ffn": True}, SIZE, "cannot load"),
        ({"num_hidden_layers": 3}, SIZE, "do not belong together"),
        ({"num_hidden_layers": 1}, SIZE, "do not belong together"),
        ({"hidden_size": 16}, SIZE, "do not belong together"),
        ({}, 3, "at least 4"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(tmp_path, changes, size, message):
    write_dinov2(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        load_pretrained(tmp_path, size)


def test_cut_and_pickled_weights_are_refused(tmp_path):
    write_dinov2(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        load_pretrained(tmp_path, SIZE)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        load_pretrained(tmp_path, SIZE)


@pytest.fixture
def hub_out_of_reach(monkeypatch, tmp_path):
    """The hub is a port of our own that refuses connections. Yields the empty local cache."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}/"
        monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda *_: url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        yield tmp_path


def test_without_the_hub_the_error_says_how_to_go_on(hub_out_of_reach):
    with pytest.raises(InputError, match=r"--backbone FOLDER.*--backbone small"):
        load_pretrained("example/tiny")


def test_a_cached_model_loads_without_the_hub(hub_out_of_reach):
    repository = hub_out_of_reach / "models--example--tiny"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    write_dinov2(snapshot)
    settings = {"size": SIZE, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (snapshot / "preprocessor_config.json").write_text(json.dumps(settings))
    assert load_pretrained("example/tiny").format.size == SIZE
