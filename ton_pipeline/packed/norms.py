"""RMS norms as one kernel. transformers spells them out in eight, and keeps float32 copies for the gradient."""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = re.compile(r"(Llama|Qwen2|Qwen2_5_VL|Qwen3|Qwen3VLText)RMSNorm")


def is_plain(layer: nn.Module) -> bool:
    """It computes w x / sqrt(mean(x²) + ε). Gemma's and Qwen3.5's norms differ."""
    return bool(_PLAIN.fullmatch(type(layer).__name__))


def fuse_norms(model: nn.Module) -> None:
    """Their weights stay as they are."""
    for layer in model.modules():
        if is_plain(layer):
            vars(layer).update(forward=functools.partial(_rms_norm, layer))


def _rms_norm(layer: Any, inputs: Tensor) -> Tensor:
    if inputs.dtype != layer.weight.dtype:
        outputs: Tensor = type(layer).forward(layer, inputs)
        return outputs
    with torch.autocast(inputs.device.type, enabled=False):  # the kernel sums in float32 by itself
        return nn.functional.rms_norm(inputs, layer.weight.shape, layer.weight, layer.variance_epsilon)
