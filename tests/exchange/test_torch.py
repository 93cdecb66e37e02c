"""Checkpoints as PyTorch writes them, against PyTorch's own outputs."""

import argparse
import pathlib

import numpy as np
import pytest

import jaxossl
from jaxossl.data import ImageFormat
from jaxossl.errors import InputError
from jaxossl.exchange.export import export
from jaxossl.exchange.importing import import_checkpoint
from jaxossl.models.resnet import ResNet
from jaxossl.models.small import SmallNet
from jaxossl.models.wideresnet import WideResNet
from tests import helpers
from tests.exchange import made

pytestmark = pytest.mark.slow
PIXELS = made.pixels(6)
HALF = {"mean": [0.5], "std": [0.5], "image_size": 8}


@pytest.fixture(autouse=True)
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    with module.no_grad():
        yield module


@pytest.fixture
def networks(torch):
    from jaxossl.crosscheck import networks

    return networks


def scaled(torch, pixels=PIXELS, mean=0.5, std=0.5):
    return ((torch.tensor(pixels) / 255 - torch.tensor(mean)) / torch.tensor(std)).movedim(3, 1)


def settled(torch, net):
    for _ in range(20):
        net(scaled(torch, made.pixels(8, seed=1)))
    return net.eval()


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def bring(torch, tmp_path, content, variant, **options):
    torch.save(content, tmp_path / "checkpoint.pth.tar")
    return import_checkpoint(tmp_path / "checkpoint.pth.tar", variant, tmp_path / "run", **options)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, np.asarray(theirs), rtol=1e-4, atol=1e-5)


def assert_scores(model, logits, unknown_probability):
    assert_close(model.logits(PIXELS / np.float32(255)), logits)
    assert_close(1 / (1 + np.exp(-model.predict(PIXELS)["unknown_score"])), unknown_probability)


def test_openmatch(torch, networks, tmp_path):
    live, net = (settled(torch, networks.WideResNet(3, 10, 1, "A")) for _ in range(2))
    net.fc_open = torch.nn.Linear(64, 6, bias=False)
    net.block2.layer[0].bn1.bias += 5  # computed and discarded there
    content = {
        "state_dict": live.state_dict(),
        "ema_state_dict": prefixed("module.", net),
        "optimizer": torch.optim.SGD(live.parameters()).state_dict(),
        "acc": np.float64(91.2),
        "history": np.arange(3),
        "args": argparse.Namespace(lr=0.03),
    }
    features = net.features(scaled(torch))
    outlier = (
        net.fc_open(features).view(6, 2, 3).softmax(1)[range(6), 0, net.fc(features).argmax(1)]
    )
    assert_scores(bring(torch, tmp_path, content, "openmatch", **HALF), net.fc(features), outlier)


def test_scomatch(torch, networks, tmp_path):
    net = settled(torch, networks.WideResNet(3, 10, 1, "A"))
    net.pos_head = torch.nn.Linear(64, 4, bias=False)
    content = {"state_dict": net.state_dict(), "ema_state_dict": None}
    logits = net.pos_head(net.features(scaled(torch)))
    model = bring(torch, tmp_path, content, "scomatch", **HALF)
    assert_scores(model, logits[:, :3], logits.softmax(1)[:, 3])


def test_t2t(torch, networks, tmp_path):
    nn, net = torch.nn, settled(torch, networks.WideResNet(3, 10, 1, "A"))
    mlp = nn.Sequential(nn.Linear(192, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 1))
    matching = nn.ModuleDict({"label_embedding": nn.Linear(3, 128), "mlp": mlp}).eval()
    content = {
        "model_state_dict": net.state_dict(),
        "rotnet_state_dict": nn.Linear(64, 4).state_dict(),
        "cmm_state_dict": matching.state_dict(),
    }
    features = net.features(scaled(torch))
    label = matching["label_embedding"](torch.eye(3)[net.fc(features).argmax(1)])
    mismatch = 1 - mlp(torch.cat([features, label], 1)).sigmoid()[:, 0]
    assert_scores(bring(torch, tmp_path, content, "t2t", image_size=8), net.fc(features), mismatch)


def test_iomatch(torch, networks, tmp_path):
    net = settled(torch, networks.WideResNet(3, 10, 1, "C"))
    projection, open_head = networks.two_layers(64, 64, 32), torch.nn.Linear(32, 4)
    parts = {"backbone": net, "mlp_proj": projection, "openset_classifier": open_head}
    content = {"ema_model": prefixed("module.", torch.nn.ModuleDict(parts)), "it": 3}
    features = net.features(scaled(torch))
    unknown = open_head(projection(features)).softmax(1)[:, 3]
    assert_scores(bring(torch, tmp_path, content, "iomatch", **HALF), net.fc(features), unknown)


def test_a_whitened_student_goes_in_and_out(torch, networks, tmp_path):
    from jaxossl.crosscheck.wad_reference import Student

    sample = made.pixels(300, seed=2)
    net = settled(torch, Student(3, 10, 1, scaled(torch, sample, 0.0, 1.0)))
    model = bring(torch, tmp_path, net.state_dict(), "wad", whiten=sample, image_size=8)
    export(tmp_path / "run", "torch", tmp_path / "out.pth")
    for found in (model, import_checkpoint(tmp_path / "out.pth", "d", tmp_path / "again")):
        assert_close(found.logits(PIXELS / np.float32(255)), net(scaled(torch, PIXELS, 0.0, 1.0)))


def test_a_teacher_classifies_by_its_nearest_anchors(torch, networks, tmp_path):
    net, anchors, labels = settled(torch, networks.Teacher(4)), made.pixels(20, seed=3), [0, 1] * 10
    net.linear = torch.nn.Linear(32, 10)  # in WAD's checkpoints, and never trained
    model = bring(torch, tmp_path, net.state_dict(), "WAD", labeled=(anchors, labels), image_size=8)
    z, known = (net(scaled(torch, pixels, 0.0, 1.0)) for pixels in (PIXELS, anchors))
    nearest = torch.stack([(z @ known[k::2].T).amax(1) for k in (0, 1)], 1)
    assert_close(model.logits(PIXELS / np.float32(255)), nearest)
    assert_close(model.predict(PIXELS)["unknown_score"], -nearest.amax(1))
    left_out = -(known @ known.T).fill_diagonal_(-1).amax(1)
    assert_close(model.cutoff.threshold, np.quantile(left_out, 0.95, method="weibull"))


def test_a_teacher_without_labels_gives_features_and_teaches_wad(torch, networks, tmp_path):
    net = settled(torch, networks.Teacher(4))
    model = bring(torch, tmp_path, net.state_dict(), "wad-teacher", image_size=8)
    images = scaled(torch, PIXELS, 0.0, 1.0)
    assert_close(model.features(PIXELS / np.float32(255)), net.features(images))
    with pytest.raises(InputError, match="--labeled"):
        model.predict(PIXELS)

    anchors, options = made.pixels(8, seed=3), {"backbone": "small-8", "steps": 24, "mirror": False}
    teacher = str(tmp_path / "run")
    student = jaxossl.fit((anchors, [0, 1] * 4), PIXELS, method="wad", teacher=teacher, **options)
    cosines = net(images) @ net(scaled(torch, anchors, 0.0, 1.0)).T
    assert_close(student.predict(PIXELS)["unknown_score"], -cosines.amax(1))


def test_a_checkpoint_that_would_run_code_is_refused(torch, tmp_path):
    class Touches:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    with pytest.raises(InputError, match="could run code"):
        bring(torch, tmp_path, {"state_dict": Touches()}, "a")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("backbone", [WideResNet(10, 1, "B"), WideResNet(10, 1), SmallNet(4)])
def test_an_export_loads_strictly_and_gives_our_logits(backbone, torch, networks, tmp_path):
    format = ImageFormat(20, 1)
    model, pixels = made.predictor(backbone, format), helpers.shapes([0, 1], side=20)
    export(made.run_folder(tmp_path / "run", model), "torch", tmp_path / "model.pth")
    saved = torch.load(tmp_path / "model.pth", weights_only=True)
    about = saved["jaxossl"]
    if about["network"] == "SmallNet":
        net = networks.SmallNet(3, about["size"], about["width"], about["channels"])
    else:
        net = networks.WideResNet(3, about["depth"], about["width"], about["variant"], 1)
    net.load_state_dict(saved["state_dict"], strict=True)
    assert about["classes"] == list(made.CLASSES)
    theirs = net.eval()(scaled(torch, pixels, about["mean"], about["std"]))
    assert_close(model.logits(pixels / np.float32(255)), theirs)


def test_a_resnet_exports_under_torchvisions_names(torch, networks, tmp_path):
    model = made.predictor(ResNet(18, 4, small_stem=True))
    export(made.run_folder(tmp_path / "run", model), "torch", tmp_path / "no-suffix")
    saved, net = torch.load(tmp_path / "no-suffix", weights_only=True), networks.Teacher(4).eval()
    state, about = saved["state_dict"], saved["jaxossl"]
    assert "layer2.0.downsample.1.running_var" in state
    del net.simclr_layer
    net.fc = torch.nn.Linear(32, 3)
    net.load_state_dict({key.replace("downsample", "shortcut"): v for key, v in state.items()})
    inputs = scaled(torch, PIXELS, about["mean"], about["std"]) / 2 + 0.5  # Teacher undoes this
    assert_close(model.logits(PIXELS / np.float32(255)), net.fc(net.features(inputs)))
