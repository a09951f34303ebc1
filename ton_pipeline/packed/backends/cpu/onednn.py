"""Matmuls on oneDNN. torch gives those in float32 to MKL, which takes twice as long on a recent AMD processor."""

from typing import Any

import torch
from torch import Tensor, nn

from ton_pipeline.packed.forwards import original_forward, set_forward

FEWEST_MULTIPLICATIONS = 2**21
"""Below this many, a call's own cost outweighs the gain."""


def is_faster() -> bool:
    """On Intel's processors MKL is as fast, and faster in the backward pass."""
    return torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def linear(input_NI: Tensor, weight_OI: Tensor, bias_O: Tensor | None = None, *, gelu: bool = False) -> Tensor:
    activation = ("gelu", (), "tanh") if gelu else ("none", (), "")
    output: Tensor = torch.ops.mkldnn._linear_pointwise(input_NI.contiguous(), weight_OI, bias_O, *activation)
    return output


def reordered(weight_OI: Tensor) -> Tensor:
    """A copy in oneDNN's blocked layout, or the weight itself where this processor has none for its precision."""
    if not torch.backends.mkldnn.is_available():
        return weight_OI
    supported = weight_OI.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._reorder_linear_weight(weight_OI, 16) if supported else weight_OI


def use_in(model: nn.Module) -> None:
    """For its linear layers' large float32 matmuls. They use the layers' own weights, which may be trained."""
    for module in model.modules():
        if type(module) is nn.Linear:
            set_forward(module, _forward)


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    in_float32 = inputs.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (inputs.is_cpu and in_float32) or inputs.numel() * layer.out_features < FEWEST_MULTIPLICATIONS:
        return original_forward(layer, inputs)
    output: Tensor = _Linear.apply(inputs.reshape(-1, layer.in_features), layer.weight, layer.bias)
    # The gradient of a view that is changed in place, as an adapter does, would cost a copy.
    return output if inputs.ndim == 2 else output.view(*inputs.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    """y = x Wᵀ + b, so dx = dy W, dW = dyᵀ x and db = Σ dy."""

    @staticmethod
    def forward(context: Any, input_NI: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
        context.save_for_backward(input_NI if weight_OI.requires_grad else None, weight_OI)
        return linear(input_NI, weight_OI, bias_O)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        (d_output_NO,) = gradients
        input_NI, weight_OI = context.saved_tensors
        needs_input, needs_weight, needs_bias = context.needs_input_grad
        return (
            linear(d_output_NO, weight_OI.T) if needs_input else None,
            d_output_NO.T @ input_NI if needs_weight else None,
            d_output_NO.sum(0) if needs_bias else None,
        )
