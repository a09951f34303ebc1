"""RMSNorm, rotary embedding and SwiGLU, with their backward passes.

On a CPU each operation is a pass over memory, and autograd would make more of them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def rms_norm(layer: Any, hidden_TD: Tensor) -> Tensor:
    """An RMS norm whose weight is frozen."""
    normed_TD: Tensor = _RmsNorm.apply(hidden_TD, layer.weight.detach(), layer.variance_epsilon)
    return normed_TD


class _RmsNorm(torch.autograd.Function):
    """y = w x r with r = 1 / sqrt(mean(x²) + ε), so dx = r (g - x r² mean(g x)) with g = w dy."""

    @staticmethod
    def forward(context: Any, hidden_TD: Tensor, weight_D: Tensor, epsilon: float) -> Tensor:
        wide_TD = hidden_TD.to(torch.float32, copy=True)
        squares_T1 = torch.linalg.vector_norm(wide_TD, dim=1, keepdim=True).square_()
        inverse_T1 = squares_T1.div_(len(weight_D)).add_(epsilon).rsqrt_()
        context.save_for_backward(hidden_TD, inverse_T1, weight_D)
        return wide_TD.mul_(inverse_T1).mul_(weight_D.float()).to(hidden_TD.dtype)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor, None, None]:
        hidden_TD, inverse_T1, weight_D = context.saved_tensors
        dtype = hidden_TD.dtype
        scaled_TD = gradients[0] * weight_D.to(dtype)
        along_T1 = (scaled_TD * hidden_TD).sum(1, keepdim=True) * inverse_T1.square() / len(weight_D)
        return scaled_TD.addcmul_(hidden_TD, along_T1.to(dtype), value=-1).mul_(inverse_T1.to(dtype)), None, None


def swiglu(gate_and_up_TI: Tensor) -> Tensor:
    """silu(gate) · up, of the two halves."""
    gated_TI: Tensor = _Swiglu.apply(gate_and_up_TI)
    return gated_TI


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, both_TI: Tensor) -> Tensor:
        gate_TI, up_TI = both_TI.chunk(2, dim=1)
        active_TI = silu(gate_TI)
        if not context.needs_input_grad[0]:
            return active_TI.mul_(up_TI)
        context.save_for_backward(both_TI, active_TI)
        return active_TI * up_TI

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Tensor:
        both_TI, active_TI = context.saved_tensors
        result_TI = torch.empty_like(both_TI)
        (gate_TI, up_TI), (d_gate_TI, d_up_TI) = both_TI.chunk(2, dim=1), result_TI.chunk(2, dim=1)
        torch.mul(gradients[0], active_TI, out=d_up_TI)
        torch.mul(gradients[0], up_TI, out=d_gate_TI)
        torch.ops.aten.silu_backward(d_gate_TI, gate_TI, grad_input=d_gate_TI)
        return result_TI


def rotated_heads(heads_THD: Tensor, key_heads: int, cos_1TD: Tensor, sin_1TD: Tensor) -> list[Tensor]:
    """Queries, keys and values, each [1, heads, T, D]. The first two have the rotary embedding."""
    first_1TD, second_1TD = sin_1TD.chunk(2, dim=2)
    signed_sin_1TD = torch.cat([-first_1TD, second_1TD], dim=2)
    parts = _Rotation.apply(heads_THD, key_heads, cos_1TD.transpose(0, 1), signed_sin_1TD.transpose(0, 1))
    return [each.transpose(0, 1)[None] for each in parts]


class _Rotation(torch.autograd.Function):
    """A head's halves (a, b) become (a, b) cos + (b, a) (-sin, sin). The gradient turns back by the same angle."""

    @staticmethod
    def forward(context: Any, heads_THD: Tensor, key_heads: int, cos_T1D: Tensor, sin_T1D: Tensor) -> Any:
        context.save_for_backward(cos_T1D, sin_T1D)
        context.rotating = rotating = heads_THD.shape[1] - key_heads
        rotated_THD = _rotate(heads_THD.clone(), rotating, cos_T1D, sin_T1D, 1)
        return rotated_THD.split([rotating - key_heads, key_heads, key_heads], dim=1)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        cos_T1D, sin_T1D = context.saved_tensors
        return _rotate(torch.cat(gradients, dim=1), context.rotating, cos_T1D, sin_T1D, -1), None, None, None


def _rotate(heads_THD: Tensor, count: int, cos_T1D: Tensor, sin_T1D: Tensor, direction: int) -> Tensor:
    """Rotates the first `count` heads, in place."""
    rotating_THD = heads_THD[:, :count]
    swapped_THD = rotating_THD.unflatten(2, (2, -1)).flip(2).flatten(2)
    rotating_THD.mul_(cos_T1D).addcmul_(swapped_THD, sin_T1D, value=direction)
    return heads_THD
