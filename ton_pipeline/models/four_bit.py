"""A language model's linear layers in 4-bit NormalFloat, for QLoRA (arXiv 2305.14314). It needs bitsandbytes.

An adapter that learns on these weights fits them and not the originals. So wherever it is merged, it is merged into
the same rounded weights, and what is evaluated and exported is what was trained.
"""

from typing import Any

import torch
from torch import Tensor, nn

BLOCK = 64
BYTES = 1 / 2 + 4 / BLOCK
"""For each weight, with its share of its block's float32 scale."""


def quantize(decoder: nn.Module, device: torch.device) -> None:
    """One layer at a time goes to the device, which never holds the whole model at its full size."""
    for layer in _linear_layers(decoder):
        packed, layer.state = _quantized(layer.weight, device)
        layer.weight, layer.__class__ = nn.Parameter(packed, requires_grad=False), _Linear


def round_weights(decoder: nn.Module, device: torch.device) -> None:
    """The values that `quantize` gives, in plain layers."""
    from bitsandbytes.functional import dequantize_4bit

    for layer in _linear_layers(decoder):
        layer.weight.data = dequantize_4bit(*_quantized(layer.weight, device))


def _linear_layers(decoder: nn.Module) -> list[Any]:
    return [module for module in decoder.modules() if isinstance(module, nn.Linear)]


def _quantized(weight: Tensor, device: torch.device) -> tuple[Tensor, Any]:
    from bitsandbytes.functional import quantize_4bit

    return quantize_4bit(weight.detach().to(device), blocksize=BLOCK, compress_statistics=False, quant_type="nf4")


class _Linear(nn.Linear):
    state: Any

    def forward(self, input: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        output: Tensor = matmul_4bit(input.to(self.state.dtype), self.weight, self.state, bias=self.bias)
        return output
