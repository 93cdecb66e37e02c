"""Keeps a comparison of gradients away from the places where they jump.

Among millions of ReLU inputs, a few lie within rounding of 0. Either slope is right there, and the
choice moves the gradient by up to a percent, even between PyTorch's own float32 and float64.
"""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

REACH = 0.02  # the most that a bias moves


@torch.no_grad()
def avoid_kinks(net: nn.Module, forward: Callable[[], Any]) -> None:
    """Shift biases so that, in `forward()`, 0 lies in the widest nearby gap between ReLU inputs."""
    for layer in _relu_inputs(net, forward):  # in order, as each shift changes the later layers
        values = torch.cat(_relu_inputs(net, forward)[layer], dim=1).clamp(-REACH, REACH)
        ends = torch.tensor([-REACH, REACH]).expand(len(values), 2)
        values = torch.cat([values, ends], dim=1).sort().values
        widest = values.diff().argmax(dim=1, keepdim=True)
        layer.bias -= (values.gather(1, widest) + values.gather(1, widest + 1))[:, 0] / 2


def _relu_inputs(net: nn.Module, forward: Callable[[], Any]) -> dict[Any, list[Tensor]]:
    """Each ReLU's inputs as (channels, values), by the last layer that added a bias to them."""
    biased, inputs = [], collections.defaultdict(list)

    def note(module: nn.Module, arguments: tuple[Tensor]) -> None:
        if isinstance(module, nn.BatchNorm2d | nn.Linear):
            biased.append(module)
        elif isinstance(module, nn.ReLU | nn.LeakyReLU):
            inputs[biased[-1]].append(arguments[0].transpose(0, 1).flatten(1))

    hooks = [module.register_forward_pre_hook(note) for module in net.modules()]
    forward()
    for hook in hooks:
        hook.remove()
    return inputs
