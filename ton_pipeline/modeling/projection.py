"""Linear layers that read the same input, as one product: y = x [W₁; W₂; …]ᵀ + b + (x A) B.

A holds their adapters' first matrices side by side, and B has the second ones on its diagonal. On a CPU the weight is
rearranged once into the blocks that the processor multiplies, which torch would do again in every product.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ton_pipeline.modeling.linear import onednn_linear


class Adapter(NamedTuple):
    down_IR: Tensor
    up_RO: Tensor


def base_of(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def adapter_of(layers: Sequence[Any], dtype: torch.dtype) -> Adapter | None:
    """The active adapters. Either all of the layers have one, or none has."""
    if not hasattr(layers[0], "lora_A") or layers[0].disable_adapters or layers[0].merged:
        return None
    (name,) = layers[0].active_adapters
    down_RI = torch.cat([layer.lora_A[name].weight for layer in layers])
    up_RO = torch.block_diag(*(layer.lora_B[name].weight.T * layer.scaling[name] for layer in layers))
    return Adapter(down_RI.T.to(dtype), up_RO.to(dtype))


class Projection:
    """It has a copy of the weights as they were, and gives them no gradient."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype, merged: Adapter | None = None) -> None:
        self._bases, self.dtype = [base_of(layer) for layer in layers], dtype
        self._four_bit = None if self._bases[0].weight.is_floating_point() else self._bases[0].forward
        if not self._four_bit:
            weight_OI = self._joined("weight")
            self._weight = _rearranged(weight_OI.addmm(merged.up_RO.T, merged.down_IR.T) if merged else weight_OI)
            self._bias = None if self._bases[0].bias is None else self._joined("bias")

    def __call__(self, inputs: Tensor, adapter: Adapter | None) -> Tensor:
        rows_NI = inputs.reshape(-1, inputs.shape[-1]).to(self.dtype)
        if self._four_bit:
            outputs_NO: Tensor = self._four_bit(rows_NI)
        else:
            outputs_NO = _Frozen.apply(rows_NI, self) if rows_NI.requires_grad else self.forward(rows_NI)
        if adapter:
            outputs_NO.addmm_(rows_NI @ adapter.down_IR, adapter.up_RO)
        return outputs_NO if inputs.ndim == 2 else outputs_NO.view(*inputs.shape[:-1], -1)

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
        self._projection, self._adapter = projection, adapter
        self._narrow = adapter and Adapter(*(each.to(projection.dtype) for each in adapter))

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._projection(inputs, self._narrow)

    def write(self, outputs_NO: Tensor, rows_NI: Tensor) -> Tensor:
        """Into a float32 buffer. The adapter's part is computed in float32 too."""
        outputs_NO.copy_(self._projection.forward(rows_NI.to(self._projection.dtype)))
        if self._adapter:
            outputs_NO.addmm_(rows_NI.float() @ self._adapter.down_IR, self._adapter.up_RO)
        return outputs_NO


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows_NI: Tensor, projection: Projection) -> Tensor:
        context.projection = projection
        return projection.forward(rows_NI)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor, None]:
        return context.projection.backward(gradients[0]), None


def _rearranged(weight_OI: Tensor) -> Tensor:
    if not weight_OI.is_cpu or not torch.backends.mkldnn.is_available():
        return weight_OI
    supported = weight_OI.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._reorder_linear_weight(weight_OI, 16) if supported else weight_OI
