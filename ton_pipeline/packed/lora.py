"""LoRA layers with fewer passes over their outputs: y = W x + s B (A x), with the sum inside the last product."""

import functools
from typing import Any

import torch
from torch import Tensor, nn


def fuse_adapters(model: nn.Module) -> None:
    """Each layer keeps its weights and their names. For anything but one plain adapter it falls back on PEFT's code."""
    for layer in model.modules():
        if hasattr(layer, "lora_A"):
            # PEFT would widen each input to float32, for autocast to narrow it again.
            vars(layer).update(cast_input_dtype_enabled=False, forward=functools.partial(_forward, layer))


def _forward(layer: Any, inputs: Tensor, *args: Any, **options: Any) -> Tensor:
    names = layer.active_adapters
    plain = len(names) == 1 and names[0] in layer.lora_A and not (layer.disable_adapters or layer.merged)
    if not plain or layer.lora_variant or args or options or not isinstance(layer.lora_dropout[names[0]], nn.Identity):
        outputs: Tensor = type(layer).forward(layer, inputs, *args, **options)
        return outputs
    (name,), rows_NI = names, inputs.reshape(-1, inputs.shape[-1])
    base_NO, low_NR = layer.base_layer(rows_NI), layer.lora_A[name](rows_NI) * layer.scaling[name]
    up_RO = layer.lora_B[name].weight.T
    in_place = base_NO.dtype == low_NR.dtype == up_RO.dtype  # autocast passes over an operation in place
    sum_NO: Tensor = base_NO.addmm_(low_NR, up_RO) if in_place else torch.addmm(base_NO, low_NR, up_RO)
    return sum_NO.view(*inputs.shape[:-1], -1)
