"""Import and export through safetensors, without PyTorch."""

import json
import logging
import sys

import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import jaxossl
from jaxossl.cli import app
from jaxossl.errors import InputError
from jaxossl.exchange.export import export
from jaxossl.exchange.importing import import_checkpoint
from jaxossl.models.heads import Mlp
from jaxossl.models.small import TwoLayerCnn
from jaxossl.models.wideresnet import WideResNet
from tests.exchange import made


def published_keys(variant, blocks=1, width=1, classes=3, seed=0):
    """A state dict with the names and shapes that the code bases write."""
    shapes, widths = {}, [16, 16 * width, 32 * width, 64 * width]

    def convolution(name, outputs, inputs, side, bias):
        shapes[f"{name}.weight"] = (outputs, inputs, side, side)
        shapes.update({f"{name}.bias": (outputs,)} if bias else {})

    def norm(name, size):
        for leaf in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{name}.{leaf}"] = (size,)
        shapes.update({f"{name}.num_batches_tracked": ()} if variant != "D" else {})

    convolution("conv1", 16, 3, 3, variant in "BC")
    for group, index in np.ndindex(3, blocks):
        name, outputs = f"block{group + 1}.layer.{index}", widths[group + 1]
        inputs = outputs if index else widths[group]
        norm(f"{name}.bn1", inputs)
        norm(f"{name}.bn2", outputs)
        convolution(f"{name}.conv1", outputs, inputs, 3, variant == "C")
        convolution(f"{name}.conv2", outputs, outputs, 3, variant == "C")
        if inputs != outputs:
            convolution(f"{name}.convShortcut", outputs, inputs, 1, variant == "C")
    norm("bn1", widths[3])
    head = "classifier" if variant == "B" else "fc"
    shapes |= {f"{head}.weight": (classes, widths[3]), f"{head}.bias": (classes,)}
    rng = np.random.default_rng(seed)
    return {
        key: np.array(rng.normal(len(shape) == 1 and "bias" not in key, 0.1, shape), np.float32)
        for key, shape in shapes.items()
    }


@pytest.fixture
def bring(tmp_path):
    def bring(weights, variant, **options):
        number = len(list(tmp_path.glob("*.safetensors")))
        safetensors.numpy.save_file(weights, path := tmp_path / f"{number}.safetensors")
        return import_checkpoint(path, variant, tmp_path / f"run{number}", image_size=8, **options)

    return bring


def head_bias(model):
    return model.model.variables["params"]["logits"]["bias"].tolist()


@pytest.mark.parametrize("variant", "ABCD")
def test_export_writes_the_published_keys_and_import_restores_the_model(variant, tmp_path):
    model = made.predictor(WideResNet(16, 2, variant))
    model.model.variables["constants"]["scaling"]["std"] /= 2
    export(made.run_folder(tmp_path / "run", model), "torch", out := tmp_path / "w.safetensors")
    shapes = {key: array.shape for key, array in safetensors.numpy.load_file(out).items()}
    assert shapes == {key: array.shape for key, array in published_keys(variant, 2, 2).items()}

    back = import_checkpoint(out, variant.lower(), tmp_path / "back")
    assert (back.classes, back.format) == (model.classes, model.format)
    assert back.model.network.backbone == model.model.network.backbone
    np.testing.assert_equal(back.model.variables, model.model.variables)
    with pytest.raises(InputError, match=f"exported from variant {variant}"):
        import_checkpoint(out, "A" if variant == "D" else "D", tmp_path / "wrong")


@pytest.mark.parametrize(
    ("name", "variant", "mean"),
    [("OpenMatch", "A", 0.4914), ("T2T", "A", 0.5), ("usb", "B", 0.485), ("IOMATCH", "C", 0.485)],
)
def test_a_code_base_names_a_variant_and_its_input_scaling(name, variant, mean, bring):
    model = bring(published_keys(variant), name).model
    assert model.network.backbone == WideResNet(10, 1, variant)
    assert model.variables["constants"]["scaling"]["mean"][0] == np.float32(mean)


@pytest.mark.parametrize("has", "AD")
@pytest.mark.parametrize("given", "AD")
def test_a_and_d_are_told_apart_by_the_layers_that_a_never_trains(has, given, bring, caplog):
    weights = published_keys("A")  # with PyTorch's own BatchNorm, as the original network has it
    for group in (2, 3) if has == "A" else ():
        weights[f"block{group}.layer.0.bn1.bias"][:] = 0
    bring(weights, given)
    assert (f"not variant {given} but {has}" in caplog.text) == (has != given)
    assert ("--variant D --slope 0" in caplog.text) == (has == "D")


def test_the_slope_survives_export_and_import(bring, tmp_path, caplog):
    bring(published_keys("A"), "D", slope=0)
    assert "--slope" not in caplog.text and "not variant" not in caplog.text
    export(tmp_path / "run0", "torch", out := tmp_path / "w.safetensors")
    back = import_checkpoint(out, "D", tmp_path / "back")
    assert back.model.network.backbone == WideResNet(10, 1, "D", slope=0)
    assert back.format == jaxossl.load(tmp_path / "run0").format


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0, 0.01])
def test_another_slope_gives_pytorchs_logits(slope, bring):
    torch = pytest.importorskip("torch")
    from jaxossl.crosscheck import networks

    weights, net = published_keys("A"), networks.WideResNet(3, 10, 1, "D").eval()
    net.load_state_dict({key: torch.from_numpy(array) for key, array in weights.items()})
    for module in list(net.modules()):
        if hasattr(module, "relu"):
            module.relu = torch.nn.LeakyReLU(slope) if slope else torch.nn.ReLU()
    images = made.pixels(4) / np.float32(255)
    expected = net(torch.from_numpy(images).permute(0, 3, 1, 2)).detach()
    model = bring(weights, "D", slope=slope, mean=[0], std=[1])
    np.testing.assert_allclose(model.logits(images), expected, rtol=1e-4, atol=1e-5)


def test_the_moving_average_is_preferred_and_another_entry_can_be_chosen(bring):
    live, average = published_keys("C", seed=1), published_keys("C", seed=2)
    weights = {f"model.module.backbone.{key}": array for key, array in live.items()}
    weights |= {f"ema_model.backbone.{key}": array for key, array in average.items()}
    assert head_bias(bring(weights, "c")) == average["fc.bias"].tolist()
    assert head_bias(bring(weights, "c", entry="model")) == live["fc.bias"].tolist()
    with pytest.raises(InputError, match="Choose from: ema_model, model"):
        bring(weights, "c", entry="state_dict")
    with pytest.raises(InputError, match="Choose one with --entry"):
        bring({key.replace("ema_", "schema_"): array for key, array in weights.items()}, "c")


@pytest.mark.parametrize(
    ("has", "given", "change", "message"),
    [
        ("C", "A", {}, r"no place for the key \S+\.bias.*--variant C"),
        ("A", "C", {}, r"conv1\.bias is missing.*--variant (A or D|D or A)"),
        ("B", "D", {}, r"fc\.weight is missing.*--variant B"),
        ("D", "wad-teacher", {}, r"layer1\.0\.conv1\.weight is missing.*--variant D or A"),
        ("D", "D", {"block2.layer.0.conv2.weight": (32, 16, 3, 3)}, r"0\.conv2\.weight has shape"),
        ("D", "D", {"bn1.running_var": (64,)}, r"bn1\.running_var holds NaN"),
        ("D", "wrn", {}, "Unknown variant 'wrn'"),
    ],
)
def test_a_wrong_variant_or_shape_names_the_key(has, given, change, message, bring, tmp_path):
    changed = {key: np.full(shape, np.nan, np.float32) for key, shape in change.items()}
    with pytest.raises(InputError, match=message):
        bring(published_keys(has) | changed, given)
    assert not (tmp_path / "run0").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["a", "b"]}, "Give 3 different names"),
        ({"classes": ["a", "b", "a"]}, "Give 3 different names"),
        ({"mean": [125.3, 123.0, 113.9]}, "pixels from 0 to 1"),
        ({"slope": -0.1}, "--slope is -0.1"),
        ({"std": [0.0]}, "above 0"),
        ({"std": [0.2, 0.2]}, "3 channels"),
        ({"labeled": (made.pixels(30), ["x", "y"] * 15)}, "has 0 images of the classes 0, 1, 2"),
    ],
)
def test_bad_options_are_refused(options, message, bring):
    with pytest.raises(InputError, match=message):
        bring(published_keys("D"), "d", **options)


def test_the_cutoff_says_that_it_is_uncalibrated_until_labeled_images_set_it(bring, caplog):
    weights, images = published_keys("A"), made.pixels(99)
    with caplog.at_level(logging.WARNING, "jaxossl"):
        plain = bring(weights, "a")
    assert "uncalibrated" in caplog.text
    assert plain.cutoff.threshold == pytest.approx(np.log(1 / 2))  # a confidence of 2/3
    model = bring(weights, "a", labeled=(images, ["x", "y", "z"] * 33))
    assert model.classes == ("x", "y", "z")
    assert model.predict(images)["is_unknown"].sum() == 4  # above rank 0.95 × 100


def test_an_existing_run_is_left_alone(tmp_path):
    run = made.run_folder(tmp_path / "run", made.predictor(TwoLayerCnn()))
    safetensors.numpy.save_file(published_keys("D"), tmp_path / "w.safetensors")
    with pytest.raises(InputError, match="holds a run already"):
        import_checkpoint(tmp_path / "w.safetensors", "d", run)
    assert jaxossl.load(run).classes == made.CLASSES


@pytest.mark.parametrize(("backbone", "head"), [(TwoLayerCnn(), None), (WideResNet(10, 1), Mlp(3))])
def test_a_model_without_a_torch_form_is_sent_to_the_jax_format(backbone, head, tmp_path):
    run = made.run_folder(tmp_path / "run", made.predictor(backbone, head=head))
    with pytest.raises(InputError, match="Use --format jax"):
        export(run, "torch", tmp_path / "w.safetensors")


def test_without_torch_the_error_gives_the_install_command(tmp_path, monkeypatch):
    from jaxossl.crosscheck import crosscheck

    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "w.pth").touch()
    for action in (crosscheck, lambda: import_checkpoint(tmp_path / "w.pth", "a", tmp_path / "r")):
        with pytest.raises(InputError, match=r'pip install "\.\[torch\]"'):
            action()


@pytest.mark.slow
def test_the_commands_import_evaluate_and_analyse(tmp_path):
    safetensors.numpy.save_file(published_keys("A"), weights := tmp_path / "w.safetensors")
    np.savez(test := tmp_path / "test.npz", images=made.pixels(8), labels=list("abcx") * 2)

    def run(*arguments):
        done = CliRunner().invoke(app, list(map(str, arguments)))
        assert done.exit_code == 0, done.exception
        return done.stdout

    options = "--classes", "a,b,c", "--mean", "0.5", "--std", "0.2,0.3,0.4", "--image-size", 8
    run("import", weights, "--variant", "OpenMatch", "--out", out := tmp_path / "run", *options)
    assert json.loads(run("evaluate", out, "--test", test, "--json"))["test"]["auroc"] is not None
    assert len(run("analyze", out, test).splitlines()) == 9
    run("export", out, "--format", "jax", "--out", tmp_path / "new" / "model.zip")
    assert (tmp_path / "new" / "model.zip").is_file()
