"""The LoRA adapters of linear layers that read the same input, as one: their change to the output is (x A) B.

A holds their scaled first matrices side by side, and B has the second ones on its diagonal.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Adapter(NamedTuple):
    down_IR: Tensor
    up_RO: Tensor


def base_of(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def adapter_of(layers: Sequence[Any], dtype: torch.dtype) -> Adapter | None:
    """The active adapters. Either all of the layers have one, or none has."""
    return joined(*active_weights(layers), dtype)


def active_weights(layers: Sequence[Any]) -> tuple[list[Tensor], list[float]]:
    """All the first matrices and then all the second ones, and the scale of each pair."""
    if not hasattr(layers[0], "lora_A") or layers[0].disable_adapters or layers[0].merged:
        return [], []
    (name,) = layers[0].active_adapters
    weights = [layer.lora_A[name].weight for layer in layers] + [layer.lora_B[name].weight for layer in layers]
    return weights, [layer.scaling[name] for layer in layers]


def joined(weights: Sequence[Tensor], scales: Sequence[float], dtype: torch.dtype) -> Adapter | None:
    if not scales:
        return None
    down_RI = torch.cat([weight * scale for weight, scale in zip(weights, scales, strict=False)])
    return Adapter(down_RI.to(dtype).T, torch.block_diag(*(weight.to(dtype) for weight in weights[len(scales) :])).T)


def merge(weight_OI: Tensor, adapter: Adapter) -> Tensor:
    """bfloat16 is rounded stochastically. To the nearest value, a young adapter would be rounded away."""
    sum_OI = weight_OI.to(torch.float32, copy=True).addmm_(adapter.up_RO.T, adapter.down_IR.T)
    if weight_OI.dtype == torch.bfloat16:  # it is the upper half of a float32
        sum_OI.view(torch.int32).add_(_dither(sum_OI.shape)).bitwise_and_(-(2**16))
    return sum_OI.to(weight_OI.dtype)


@functools.cache
def _dither(shape: torch.Size) -> Tensor:
    return torch.randint(2**16, shape, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
