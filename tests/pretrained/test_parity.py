"""Each backbone against its PyTorch original, with the published weights."""

import jax
import numpy as np
import pytest

from jaxossl.errors import InputError
from jaxossl.models.pretrained import load_pretrained

pytestmark = pytest.mark.slow


def ours(name, size=None):
    try:
        pretrained = load_pretrained(name, size).as_published()
    except InputError as error:
        if "could not be fetched" in str(error):
            pytest.skip(f"needs {name} from Hugging Face")
        raise
    side = pretrained.format.size
    images = np.random.default_rng(0).normal(size=(1, side, side, 3)).astype("f4")
    with jax.default_matmul_precision("highest"):
        features = jax.jit(pretrained.backbone.apply)(pretrained.variables, images)
    return images.transpose(0, 3, 1, 2), features


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("facebook/dinov2-small", None, {}),
        ("facebook/dinov2-small", 100, {}),
        ("google/vit-base-patch16-224", None, {}),
        ("google/vit-base-patch16-224", 64, {"interpolate_pos_encoding": True}),
        ("microsoft/resnet-50", None, {}),
    ],
)
def test_matches_transformers(name, size, options):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    images, actual = ours(name, size)
    model = transformers.AutoModel.from_pretrained(name, local_files_only=True).eval()
    with torch.inference_mode():
        output = model(torch.from_numpy(images), **options)
    expected = output.pooler_output.flatten(1) if "resnet" in name else output[0][:, 0]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_matches_timms_weights_run_by_torch(name):
    torch = pytest.importorskip("torch")
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch.nn import functional

    images, actual = ours(name)
    weights = load_file(hf_hub_download(name, "model.safetensors", local_files_only=True))

    def convolve(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))

    x = convolve(torch.from_numpy(images), "conv1", "bn1", 2).relu()
    x = functional.max_pool2d(x, 3, 2, 1)
    for block in sorted({key[: len("layer1.0.")] for key in weights if key.startswith("layer")}):
        stride = 2 if block in ("layer2.0.", "layer3.0.", "layer4.0.") else 1
        strides = (1, stride, 1) if block + "conv3.weight" in weights else (stride, 1)
        y = x
        for index, step in enumerate(strides, start=1):
            y = convolve(y.relu(), f"{block}conv{index}", f"{block}bn{index}", step)
        if block + "downsample.0.weight" in weights:
            x = convolve(x, block + "downsample.0", block + "downsample.1", stride)
        x = (x + y).relu()
    np.testing.assert_allclose(actual, x.mean((2, 3)), atol=1e-3)
