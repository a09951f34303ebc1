"""RMS norms as one kernel. transformers spells them out in eight, and keeps float32 copies for the gradient."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from ton_pipeline.packed.forwards import original_forward, set_forward

_PLAIN = re.compile(r"(Llama|Qwen2|Qwen2_5_VL|Qwen3|Qwen3VLText|SmolLM3)RMSNorm")


def can_fuse(layer: nn.Module) -> bool:
    """Whether it computes w x / sqrt(mean(x²) + ε). Gemma's and Qwen3.5's norms differ."""
    return bool(_PLAIN.fullmatch(type(layer).__name__))


def fuse_norms(model: nn.Module) -> None:
    for layer in model.modules():
        if can_fuse(layer):
            set_forward(layer, _rms_norm)


def _rms_norm(layer: Any, inputs: Tensor) -> Tensor:
    if inputs.dtype != layer.weight.dtype:
        return original_forward(layer, inputs)
    with torch.autocast(inputs.device.type, enabled=False):  # the kernel sums in float32 by itself
        return nn.functional.rms_norm(inputs, layer.weight.shape, layer.weight, layer.variance_epsilon)
