"""Run float32 linear layers through oneDNN, which is up to twice as fast as MKL on AMD CPUs.

On Intel's, MKL decodes faster.
"""

import platform
from functools import partial

import torch
from torch import Tensor

from kvgate.core.hardware import cpu_name


def use_onednn(module: torch.nn.Module) -> None:
    """Switch each float32 CPU linear layer, if this build of torch has the operator."""
    if platform.machine() != "x86_64" or "Intel" in cpu_name() or not _works():
        return
    for layer in module.modules():
        if type(layer) is torch.nn.Linear and layer.weight.type() == "torch.FloatTensor":
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]


def _linear(layer: torch.nn.Linear, states: Tensor) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(
        states, layer.weight, layer.bias, "none", [], ""
    )
    return out


@torch.inference_mode()
def _works() -> bool:
    # The operator is the one that torch.compile uses, but it is not public.
    layer, states = torch.nn.Linear(8, 8), torch.ones(1, 2, 8)
    try:
        return torch.allclose(_linear(layer, states), layer(states), atol=1e-5)
    except (AttributeError, RuntimeError, TypeError):
        return False
