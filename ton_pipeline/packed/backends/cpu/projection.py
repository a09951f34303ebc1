"""Linear layers that read the same input, as one product: y = x [W₁; W₂; …]ᵀ + b + (x A) B.

A and B are their `adapters`. On a CPU the weight is rearranged once into the blocks that the processor multiplies,
which torch would do again in every product.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ton_pipeline.packed.backends.cpu import adapters
from ton_pipeline.packed.backends.cpu.adapters import Adapter, base_of
from ton_pipeline.packed.backends.cpu.linear import onednn_linear


class Projection:
    """It has a copy of the weights as they were, and gives them no gradient."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype, merged: Adapter | None = None) -> None:
        self._layers, self._bases, self.dtype = layers, [base_of(layer) for layer in layers], dtype
        self._four_bit = None if self._bases[0].weight.is_floating_point() else self._bases[0].forward
        if not self._four_bit:
            weight_OI = self._joined("weight")
            self._weight = _rearranged(adapters.merge(weight_OI, merged) if merged else weight_OI)
            self._bias = None if self._bases[0].bias is None else self._joined("bias")

    def __call__(self, inputs: Tensor, adapter: Adapter | None) -> Tensor:
        rows_NI = inputs.reshape(-1, inputs.shape[-1]).to(self.dtype)
        outputs_NO: Tensor = self._four_bit(rows_NI) if self._four_bit else self.forward(rows_NI)
        if adapter:
            outputs_NO.addmm_(rows_NI @ adapter.down_IR, adapter.up_RO)
        return outputs_NO if inputs.ndim == 2 else outputs_NO.view(*inputs.shape[:-1], -1)

    def in_a_pass(self, rows_NI: Tensor) -> Tensor:
        """With the adapters that are active now, and with gradients for them and for the input."""
        weights, scales = adapters.active_weights(self._layers)
        outputs_NO: Tensor = _Pass.apply(rows_NI.to(self.dtype), self, scales, *weights)
        return outputs_NO

    def forward(self, rows_NI: Tensor) -> Tensor:
        product = onednn_linear if self._weight.is_mkldnn else nn.functional.linear
        return product(rows_NI, self._weight, self._bias)

    def with_gelu(self, rows_NI: Tensor) -> Tensor:
        """`forward`, and then GELU in its tanh form."""
        if not self._weight.is_mkldnn:
            return nn.functional.gelu(self.forward(rows_NI), approximate="tanh")
        return onednn_linear(rows_NI, self._weight, self._bias, gelu=True)

    def backward(self, gradient_NO: Tensor) -> Tensor:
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


class Adapted:
    """A projection with its adapter as that is now, for decoding."""

    def __init__(self, projection: Projection, adapter: Adapter | None) -> None:
        self._projection, self._adapter, self.dtype = projection, adapter, projection.dtype
        self.few_rows_dtype = torch.float32 if adapter else projection.dtype

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._projection(inputs, self._narrow)

    @functools.cached_property
    def _narrow(self) -> Adapter | None:
        return self._adapter and Adapter(*(each.to(self._projection.dtype) for each in self._adapter))

    def of_few_rows(self, rows_NI: Tensor) -> Tensor:
        """An adapter's part is computed in float32, whose small products start faster."""
        outputs_NO = self._projection.forward(rows_NI.to(self._projection.dtype))
        if not self._adapter:
            return outputs_NO
        return outputs_NO.float().addmm_(rows_NI.float() @ self._adapter.down_IR, self._adapter.up_RO)


class _Pass(torch.autograd.Function):
    """y = x Wᵀ + z B with z = x A, so dz = dy Bᵀ, dx = dy W + dz Aᵀ, dA = xᵀ dz and dB = zᵀ dy."""

    @staticmethod
    def forward(context: Any, rows_NI: Tensor, projection: Projection, scales: list[float], *weights: Tensor) -> Tensor:
        outputs_NO, adapter = projection.forward(rows_NI), adapters.joined(weights, scales, projection.dtype)
        context.projection, context.scales = projection, scales
        if adapter:
            low_NR = rows_NI @ adapter.down_IR
            outputs_NO.addmm_(low_NR, adapter.up_RO)
            context.save_for_backward(rows_NI, low_NR, *adapter)
            context.widths, context.ranks = zip(*(weight.shape for weight in weights[len(scales) :]), strict=True)
        return outputs_NO

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        (outputs_NO,) = gradients
        of_rows_NI = context.projection.backward(outputs_NO) if context.needs_input_grad[0] else None
        if not context.scales:
            return of_rows_NI, None, None
        rows_NI, low_NR, down_IR, up_RO = context.saved_tensors
        of_low_NR = outputs_NO @ up_RO.T
        if of_rows_NI is not None:
            of_rows_NI.addmm_(of_low_NR, down_IR.T)
        downs = (of_low_NR.T @ rows_NI).float().split(context.ranks)
        ups = (low_NR.T @ outputs_NO).T.split(context.widths)
        of_downs = (each * scale for each, scale in zip(downs, context.scales, strict=True))
        return of_rows_NI, None, None, *of_downs, *(up.split(context.ranks, dim=1)[n] for n, up in enumerate(ups))


def _rearranged(weight_OI: Tensor) -> Tensor:
    if not weight_OI.is_cpu or not torch.backends.mkldnn.is_available():
        return weight_OI
    supported = weight_OI.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._reorder_linear_weight(weight_OI, 16) if supported else weight_OI
