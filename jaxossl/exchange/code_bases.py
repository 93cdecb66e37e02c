"""What each code base's checkpoints hold: which network, which heads, and for what input."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn

from jaxossl.errors import InputError, unknown_name
from jaxossl.exchange.checkpoints import T2T_MATCHING
from jaxossl.exchange.names import Renames, Weights
from jaxossl.methods.t2t import Mismatch
from jaxossl.models.anchor_head import FarFromAnchors
from jaxossl.models.heads import Linear, Mlp
from jaxossl.models.open_heads import KnownOutputs, Matching, OneVsAll
from jaxossl.models.pretrained import IMAGENET_MEAN, IMAGENET_STD
from jaxossl.models.resnet import ResNet
from jaxossl.models.wideresnet import SLOPE, WideResNet
from jaxossl.scores.detectors import Softmax
from jaxossl.scores.from_heads import NovelOutputs, OneVsAllRejection

TEACHER = "wad-teacher"
CIFAR10 = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
IMAGENET = IMAGENET_MEAN, IMAGENET_STD
HALF = (0.5,), (0.5,)
CLASSIFIER_KEYS = {"A": "fc", "B": "classifier", "C": "fc", "D": "fc"}


class CodeBase(NamedTuple):
    """A network, and the mean and standard deviation that its CIFAR-10 runs scale images with."""

    variant: str
    mean: tuple[float, ...]
    std: tuple[float, ...]


CODE_BASES = {
    **dict.fromkeys(("a", "fixmatch", "openmatch", "scomatch"), CodeBase("A", *CIFAR10)),
    "t2t": CodeBase("A", *HALF),
    **dict.fromkeys(("b", "usb", "bdmatch"), CodeBase("B", *IMAGENET)),
    **dict.fromkeys(("c", "iomatch"), CodeBase("C", *IMAGENET)),
    **dict.fromkeys(("d", "ds3l", "wad"), CodeBase("D", *CIFAR10)),
    **dict.fromkeys((TEACHER, "teacher", "resnet-18"), CodeBase(TEACHER, *HALF)),
}


@dataclass(frozen=True)
class Layout:
    """Our modules for a checkpoint. A teacher has 0 classes."""

    name: str
    backbone: nn.Module
    heads: dict[str, nn.Module]
    renames: Renames
    detector: Any
    classes: int


def code_base(name: str, weights: Weights) -> CodeBase:
    """The entry for `--variant`. "wad" means the teacher where the weights are a ResNet's."""
    key = name.lower().replace("_", "-")
    if key not in CODE_BASES:
        raise unknown_name("variant", name, CODE_BASES)
    return CODE_BASES[TEACHER if key == "wad" and "layer1.0.conv1.weight" in weights else key]


def size_of(weights: Weights, key: str, axis: int = 0) -> int:
    if key not in weights:
        raise InputError(f"The key {key} is missing.")
    if weights[key].ndim < 2 or not weights[key].size:
        raise InputError(f"{key} has shape {weights[key].shape}, which is no layer's weights.")
    return weights[key].shape[axis]


def layout_of(variant: str, weights: Weights, slope: float = SLOPE) -> Layout:
    """Read the sizes off the weights, and the detector off the heads that are there."""
    if variant == TEACHER:
        backbone = ResNet(18, size_of(weights, "layer1.0.conv1.weight"), small_stem=True)
        projection = Mlp(size_of(weights, "simclr_layer.2.weight"))
        renames = {"downsample": "shortcut", **two_layers("simclr_layer")}
        return Layout(
            "resnet-18", backbone, {"projection": projection}, renames, FarFromAnchors(), 0
        )

    width = max(1, size_of(weights, "block1.layer.0.conv1.weight") // 16)
    found = (re.match(r"block\d\.layer\.(\d\d?)\.", key) for key in weights)
    depth = 6 * (1 + max(int(match[1]) for match in found if match)) + 4
    name, wide = f"wrn-{depth}-{width}-{variant.lower()}", WideResNet(depth, width, variant, slope)

    heads: dict[str, nn.Module]
    if "pos_head.weight" in weights:  # SCOMatch, whose fc is never trained
        classes = size_of(weights, "pos_head.weight") - 1
        heads = {"open": Linear(classes + 1, bias=False), "logits": KnownOutputs(classes)}
        return Layout(name, wide, heads, {"^open": "pos_head"}, NovelOutputs(), classes)

    classes = size_of(weights, f"{CLASSIFIER_KEYS[variant]}.weight")
    heads, renames = {"logits": Linear(classes)}, {"^logits": CLASSIFIER_KEYS[variant]}
    detector: Any = Softmax()
    if "fc_open.weight" in weights:  # OpenMatch
        heads["ova"], renames["^ova"] = OneVsAll(classes), "fc_open"
        detector = OneVsAllRejection()
    elif "openset_classifier.weight" in weights:  # IOMatch
        heads["projection"] = Mlp(size_of(weights, "mlp_proj.2.weight"))
        heads["open"] = Linear(classes + 1, source="projection")
        renames |= {"^open": "openset_classifier", **two_layers("mlp_proj")}
        detector = NovelOutputs()
    elif f"{T2T_MATCHING}mlp.0.weight" in weights:
        heads["match"] = Matching(classes, size_of(weights, f"{T2T_MATCHING}mlp.0.weight"))
        layers = {"embedding": "label_embedding", "hidden": "mlp.0", "bn": "mlp.1", "out": "mlp.3"}
        renames |= {f"^match.{ours}": T2T_MATCHING + theirs for ours, theirs in layers.items()}
        detector = Mismatch()
    return Layout(name, wide, heads, renames, detector, classes)


def two_layers(sequential: str, head: str = "projection") -> dict[str, str]:
    """The names of an `Mlp` head's layers in PyTorch's Linear, ReLU, Linear."""
    return {f"^{head}.hidden": f"{sequential}.0", f"^{head}.out": f"{sequential}.2"}
