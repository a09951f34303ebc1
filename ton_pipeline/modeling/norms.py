"""RMS norms as one kernel. transformers spells them out in eight, and keeps float32 copies for the gradient."""

import functools
from typing import Any

import torch
from torch import Tensor, nn


def fuse_norms(model: nn.Module) -> None:
    """For the norms that compute w x / sqrt(mean(x²) + ε), as Llama's and Qwen's do. Their weights stay as they are."""
    for layer in model.modules():
        if type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon"):
            vars(layer).update(forward=functools.partial(_forward, layer))


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    if inputs.dtype != layer.weight.dtype:
        outputs: Tensor = type(layer).forward(layer, inputs)
        return outputs
    with torch.autocast(inputs.device.type, enabled=False):  # the kernel sums in float32 by itself
        return nn.functional.rms_norm(inputs, layer.weight.shape, layer.weight, layer.variance_epsilon)
