"""Linear layers that read the same input, as one matmul: y = x [W₁; W₂; …]ᵀ + b + (x A) B.

A and B are their LoRA adapters. The weight is reordered once into the blocks that the processor multiplies, which
torch would do again in every matmul. Shapes: N rows, I inputs, O outputs, R the adapters' ranks together.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ton_pipeline.packed.backends import lora
from ton_pipeline.packed.backends.cpu import onednn

LinearGroup = tuple[nn.Module, ...]
"""Linear or LoRA layers that read the same input."""


class FusedLinear:
    """It holds a copy of the weights as they were, and gives them no gradient. The layers' own are never written."""

    def __init__(self, layers: LinearGroup, dtype: torch.dtype, merged: lora.Adapter | None = None) -> None:
        """`merged` is an adapter to add to the copy."""
        self._layers, self.dtype = layers, dtype
        self._bases = [lora.base_of(layer) for layer in layers]
        weight_OI = self._joined("weight")
        if merged:
            weight_OI = torch.addmm(weight_OI, merged.up_RO.T, merged.down_IR.T)
        self._weight = onednn.reordered(weight_OI)
        self._bias = None if self._bases[0].bias is None else self._joined("bias")

    def __call__(self, inputs: Tensor, adapter: lora.Adapter | None = None) -> Tensor:
        """For inference."""
        return lora.adapted_linear(self.matmul, self.dtype, adapter, inputs)

    def with_gradients(self, rows_NI: Tensor) -> Tensor:
        """For training: with the adapters that are active now, and with gradients for them and for the input."""
        weights, scales = lora.active_weights(self._layers)
        outputs_NO: Tensor = _AdaptedMatmul.apply(rows_NI.to(self.dtype), self, scales, *weights)
        return outputs_NO

    def matmul(self, rows_NI: Tensor) -> Tensor:
        """x Wᵀ + b"""
        linear = onednn.linear if self._weight.is_mkldnn else nn.functional.linear
        return linear(rows_NI, self._weight, self._bias)

    def matmul_and_gelu(self, rows_NI: Tensor) -> Tensor:
        """GELU(x Wᵀ + b), in its tanh form."""
        if not self._weight.is_mkldnn:
            return nn.functional.gelu(self.matmul(rows_NI), approximate="tanh")
        return onednn.linear(rows_NI, self._weight, self._bias, gelu=True)

    def input_gradient(self, gradient_NO: Tensor) -> Tensor:
        """dx = Σ dyᵢ Wᵢ, from the layers' own weights."""
        weights = [base.weight for base in self._bases]
        first, *others = zip(gradient_NO.split([len(each) for each in weights], dim=1), weights, strict=True)
        gradient_NI = torch.mm(*first)
        for other in others:
            gradient_NI.addmm_(*other)
        return gradient_NI

    def _joined(self, name: str) -> Tensor:
        parts = [getattr(base, name).detach().to(self.dtype) for base in self._bases]
        joined: Tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        return joined


class _AdaptedMatmul(torch.autograd.Function):
    """y = x Wᵀ + z B with z = x A, so dz = dy Bᵀ, dx = dy W + dz Aᵀ, dA = xᵀ dz and dB = zᵀ dy."""

    @staticmethod
    def forward(context: Any, rows_NI: Tensor, linear: FusedLinear, scales: list[float], *weights: Tensor) -> Tensor:
        context.linear, context.scales = linear, scales
        outputs_NO = linear.matmul(rows_NI)
        if adapter := lora.join_adapters(weights, scales, linear.dtype):
            low_NR = rows_NI @ adapter.down_IR
            outputs_NO.addmm_(low_NR, adapter.up_RO)
            context.save_for_backward(rows_NI, low_NR, *adapter)
            context.widths, context.ranks = zip(*(up.shape for up in weights[len(scales) :]), strict=True)
        return outputs_NO

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        (d_outputs_NO,) = gradients
        d_rows_NI = context.linear.input_gradient(d_outputs_NO) if context.needs_input_grad[0] else None
        if not context.scales:
            return d_rows_NI, None, None
        rows_NI, low_NR, down_IR, up_RO = context.saved_tensors
        d_low_NR = d_outputs_NO @ up_RO.T
        if d_rows_NI is not None:
            d_rows_NI.addmm_(d_low_NR, down_IR.T)
        unscaled = (d_low_NR.T @ rows_NI).float().split(context.ranks)
        d_downs = [each * scale for each, scale in zip(unscaled, context.scales, strict=True)]
        d_up_by_layer = (low_NR.T @ d_outputs_NO).T.split(context.widths)
        d_ups = [each.split(context.ranks, dim=1)[n] for n, each in enumerate(d_up_by_layer)]  # the diagonal's blocks
        return d_rows_NI, None, None, *d_downs, *d_ups
