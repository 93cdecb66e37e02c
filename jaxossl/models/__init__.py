"""Linen backbones and heads."""

from jaxossl.models.heads import Linear, Mlp
from jaxossl.models.network import Model, Network
from jaxossl.models.resnet import ResNet
from jaxossl.models.scaling import Standardise
from jaxossl.models.small import SmallNet, TwoLayerCnn
from jaxossl.models.vit import VisionTransformer
from jaxossl.models.wideresnet import WideResNet

__all__ = [
    "Linear",
    "Mlp",
    "Model",
    "Network",
    "ResNet",
    "SmallNet",
    "Standardise",
    "TwoLayerCnn",
    "VisionTransformer",
    "WideResNet",
]
