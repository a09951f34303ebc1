"""Float32 linear layers on oneDNN. torch gives them to MKL, which takes twice as long on a recent AMD processor."""

from typing import Any

import torch
from torch import Tensor, nn

FEWEST_PRODUCTS = 2**21
"""Below this many multiplications, a call's own cost outweighs the gain."""


def onednn_is_faster() -> bool:
    """On Intel's processors MKL is as fast, and faster in the backward pass."""
    return torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def use_onednn(model: nn.Module) -> None:
    """Each layer keeps its weights and its name, and on any other device or precision works as before."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = _Linear


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        suits = input.is_cpu and input.dtype == self.weight.dtype == torch.float32
        if not suits or torch.is_autocast_enabled("cpu") or input.numel() * self.out_features < FEWEST_PRODUCTS:
            return super().forward(input)
        output: Tensor = _Product.apply(input.reshape(-1, self.in_features), self.weight, self.bias)
        # The gradient of a view that is changed in place, as an adapter does, would cost a copy.
        return output if input.ndim == 2 else output.view(*input.shape[:-1], -1)


class _Product(torch.autograd.Function):
    """y = x Wᵀ + b, so dx = dy W, dW = dyᵀ x and db = Σ dy."""

    @staticmethod
    def forward(context: Any, input_NI: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
        context.save_for_backward(input_NI if weight_OI.requires_grad else None, weight_OI)
        return onednn_linear(input_NI, weight_OI, bias_O)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        (output_NO,), (input_NI, weight_OI), needed = gradients, context.saved_tensors, context.needs_input_grad
        return (
            onednn_linear(output_NO, weight_OI.T) if needed[0] else None,
            output_NO.T @ input_NI if needed[1] else None,
            output_NO.sum(0) if needed[2] else None,
        )


def onednn_linear(input_NI: Tensor, weight_OI: Tensor, bias_O: Tensor | None = None, *, gelu: bool = False) -> Tensor:
    after = ("gelu", (), "tanh") if gelu else ("none", (), "")
    output: Tensor = torch.ops.mkldnn._linear_pointwise(input_NI.contiguous(), weight_OI, bias_O, *after)
    return output
