"""Backbones by name."""

import re
from pathlib import Path

import flax.linen as nn

from jaxossl.errors import InputError, unknown_name
from jaxossl.models.pretrained import DEFAULT_BACKBONE
from jaxossl.models.resnet import ResNet
from jaxossl.models.small import SmallNet, TwoLayerCnn
from jaxossl.models.wideresnet import WideResNet
from jaxossl.user_code import from_file

NAMED = {
    "small": SmallNet(),
    "paf-cnn": TwoLayerCnn(),
    "resnet-18": ResNet(depth=18, small_stem=True),
}
_WIDE = re.compile(r"wrn-(\d+)-([1-9]\d*)(?:-([a-d]))?")
_SMALL = re.compile(r"small-([1-9]\d*)")


def is_pretrained(name: str) -> bool:
    """Whether `name` is a folder of weights or a model on Hugging Face."""
    built_in = name in NAMED or _WIDE.fullmatch(name) or _SMALL.fullmatch(name)
    return not built_in and ".py:" not in name and ("/" in name or Path(name).is_dir())


def build_backbone(name: str) -> nn.Module:
    """An untrained backbone: `small`, `small-64`, `wrn-28-2`, `wrn-28-2-a`, `my_file.py:MyNet`."""
    if ".py:" in name:
        return from_file(name, nn.Module, "flax.linen.Module")()
    if wide := _WIDE.fullmatch(name.lower()):
        depth, width, variant = int(wide[1]), int(wide[2]), (wide[3] or "d").upper()
        if depth < 10 or depth % 6 != 4:
            raise InputError(f"{name}: a WideResNet's depth is 6n + 4. Use 10, 16, 22, 28, ...")
        return WideResNet(depth, width, variant)
    if small := _SMALL.fullmatch(name.lower()):
        return SmallNet(int(small[1]))
    if name.lower() not in NAMED:
        raise unknown_name("backbone", name, [*NAMED, "wrn-28-2", DEFAULT_BACKBONE])
    return NAMED[name.lower()]
