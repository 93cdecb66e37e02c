"""Two backbones that train in minutes on a CPU."""

import flax.linen as nn
from jaxtyping import Array, Float

from jaxossl.models.layers import Conv
from jaxossl.models.normalisation import batch_norm
from jaxossl.models.shapes import Maps
from jaxossl.storage import storable


@storable
class SmallNet(nn.Module):
    """A residual net that halves its maps down to 4×4: five convolutions at 28 or 32 pixels.

    It strides from the first layer on, because wide, shallow maps are where a CPU is slowest.
    Features are 4 · width wide.
    """

    width: int = 32

    @nn.compact
    def __call__(self, x: Maps, train: bool = False) -> Float[Array, "batch features"]:
        def layer(x: Maps, features: int, kernel: int, stride: int, name: str) -> Maps:
            x = Conv(features, kernel, stride, name=f"conv{name}")(x, train)
            return batch_norm(x, train, f"bn{name}", slope=0)

        kernel, stride = (5, 2) if x.shape[1] > 16 else (3, 1)
        x = layer(x, self.width, kernel, stride, "0")
        group = 0
        while group < 2 or x.shape[1] > 4:
            group += 1
            features = self.width * min(2**group, 4)
            x = layer(x, features, 3, 2, f"{group}a")
            x = x + layer(x, features, 3, 1, f"{group}b")
        return x.mean(axis=(1, 2))


@storable
class TwoLayerCnn(nn.Module):
    """PAF's MNIST network. The paper gives only its depth; the widths are ours."""

    @nn.compact
    def __call__(self, x: Maps, train: bool = False) -> Float[Array, "batch features"]:
        for index, features in enumerate((32, 64), start=1):
            x = Conv(features, 3, name=f"conv{index}")(x, train)
            x = batch_norm(x, train, f"bn{index}", slope=0)
            x = nn.max_pool(x, (2, 2), (2, 2))
        flat = x.reshape(x.shape[0], -1)
        return nn.relu(nn.Dense(128, dtype=x.dtype, name="dense")(flat))
