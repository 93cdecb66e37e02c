"""WideResNet (Zagoruyko and Komodakis, 2016), in the variants that open-set code bases use."""

from typing import NamedTuple

import flax.linen as nn
from jaxtyping import Array, Float

from jaxossl.models.layers import Conv
from jaxossl.models.normalisation import batch_norm
from jaxossl.models.shapes import Maps
from jaxossl.storage import storable

SLOPE = 0.1  # of the leaky ReLUs, in all four variants' code bases


class Variant(NamedTuple):
    """What differs between code bases that all say "WRN-28-2"."""

    raw_downsampling: bool = False  # groups 2 and 3 start from x, not from act(bn1(x))
    stem_bias: bool = False
    block_bias: bool = False
    epsilon: float = 1e-5
    last_epsilon: float = 1e-5


VARIANTS = {
    "A": Variant(raw_downsampling=True),  # FixMatch-pytorch, OpenMatch, T2T, SCOMatch
    "B": Variant(raw_downsampling=True, stem_bias=True, last_epsilon=1e-3),  # current USB
    "C": Variant(stem_bias=True, block_bias=True, epsilon=1e-3, last_epsilon=1e-3),  # IOMatch
    "D": Variant(),  # DS3L, WAD
}


class Block(nn.Module):
    features: int
    stride: int
    variant: Variant
    slope: float

    @nn.compact
    def __call__(self, x: Maps, train: bool) -> Maps:
        def activate(x: Maps, name: str) -> Maps:
            return batch_norm(x, train, name, epsilon=self.variant.epsilon, slope=self.slope)

        def conv(x: Maps, name: str, kernel: int = 3, stride: int = 1) -> Maps:
            return Conv(self.features, kernel, stride, self.variant.block_bias, name=name)(x, train)

        if x.shape[-1] == self.features:
            y, shortcut = conv(activate(x, "bn1"), "conv1"), x
        else:
            if self.stride == 1 or not self.variant.raw_downsampling:
                x = activate(x, "bn1")
            y, shortcut = conv(x, "conv1", 3, self.stride), conv(x, "shortcut", 1, self.stride)
        return shortcut + conv(activate(y, "bn2"), "conv2")


@storable
class WideResNet(nn.Module):
    """Three groups of (depth − 4) / 6 pre-activation blocks; features are 64 · width wide.

    Every variant keeps BatchNorm statistics at momentum 0.9: the 0.999 of A to C needs thousands
    of steps to settle, and changes no output in training.

    Attributes:
        slope: Of the activations below zero. 0 gives the plain ReLUs of the original network.
    """

    depth: int = 28
    width: int = 2
    variant: str = "D"
    slope: float = SLOPE

    @nn.compact
    def __call__(self, x: Maps, train: bool = False) -> Float[Array, "batch features"]:
        variant = VARIANTS[self.variant]
        x = Conv(16, 3, bias=variant.stem_bias, name="conv1")(x, train)
        for group in (1, 2, 3):
            for index in range((self.depth - 4) // 6):
                stride = 2 if group > 1 and index == 0 else 1
                features = 8 * 2**group * self.width
                block = Block(features, stride, variant, self.slope, name=f"block{group}_{index}")
                x = block(x, train)
        x = batch_norm(x, train, "bn1", epsilon=variant.last_epsilon, slope=self.slope)
        return x.mean(axis=(1, 2))
