"""LoRA layers in fewer operations than PEFT's: y = x Wᵀ + (x A) B, with the sum inside the last matmul.

Shapes: N rows, I inputs, O outputs, R the rank.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ton_pipeline.packed.forwards import Forward, original_forward, set_forward


class Adapter(NamedTuple):
    """A and B. For layers that read the same input, A has theirs side by side and B has theirs on its diagonal."""

    down_IR: Tensor
    """With the adapter's scale."""
    up_RO: Tensor


def is_lora(layer: nn.Module) -> bool:
    return hasattr(layer, "lora_A")


def base_of(layer: Any) -> Any:
    """The linear layer itself, whether or not it has an adapter."""
    return getattr(layer, "base_layer", layer)


def fuse_adapters(model: nn.Module) -> None:
    """For anything but one plain adapter, a layer falls back on PEFT's code."""
    for layer in filter(is_lora, model.modules()):
        # PEFT would widen each input to float32, for autocast to narrow it again.
        vars(layer)["cast_input_dtype_enabled"] = False
        set_forward(layer, _fused_forward)


def _fused_forward(layer: Any, inputs: Tensor, *args: Any, **options: Any) -> Tensor:
    if args or options or not _has_one_plain_adapter(layer):
        return original_forward(layer, inputs, *args, **options)
    (name,) = layer.active_adapters
    rows_NI = inputs.reshape(-1, inputs.shape[-1])
    base_NO = layer.base_layer(rows_NI)
    low_NR = layer.lora_A[name](rows_NI) * layer.scaling[name]
    up_RO = layer.lora_B[name].weight.T
    in_place = base_NO.dtype == low_NR.dtype == up_RO.dtype  # autocast passes over an operation in place
    sum_NO: Tensor = base_NO.addmm_(low_NR, up_RO) if in_place else torch.addmm(base_NO, low_NR, up_RO)
    return sum_NO.view(*inputs.shape[:-1], -1)


def _has_one_plain_adapter(layer: Any) -> bool:
    names = layer.active_adapters
    if len(names) != 1 or names[0] not in layer.lora_A or layer.disable_adapters or layer.merged:
        return False
    return not layer.lora_variant and isinstance(layer.lora_dropout[names[0]], nn.Identity)


def inference_forwards(model: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Forward]:
    """A `forward` for each LoRA layer, whose adapter is scaled and cast once, and not in every decoding step."""
    return {
        layer: functools.partial(adapted_linear, base_of(layer), dtype, adapter_of([layer], dtype))
        for layer in filter(is_lora, model.modules())
    }


def adapted_linear(base: Forward, dtype: torch.dtype, adapter: Adapter | None, inputs: Tensor) -> Tensor:
    """base(x) + (x A) B, for inference."""
    rows_NI = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    outputs_NO = base(rows_NI)
    if adapter:
        outputs_NO.addmm_(rows_NI @ adapter.down_IR, adapter.up_RO)
    return outputs_NO if inputs.ndim == 2 else outputs_NO.view(*inputs.shape[:-1], -1)


def adapter_of(layers: Sequence[Any], dtype: torch.dtype) -> Adapter | None:
    """The active adapters of layers that read the same input, as one. Either all of them have one, or none has."""
    return join_adapters(*active_weights(layers), dtype)


def active_weights(layers: Sequence[Any]) -> tuple[list[Tensor], list[float]]:
    """Each layer's `lora_A` weight and then each one's `lora_B` weight, and the scale of each pair."""
    if not is_lora(layers[0]) or layers[0].disable_adapters or layers[0].merged:
        return [], []
    (name,) = layers[0].active_adapters
    weights = [layer.lora_A[name].weight for layer in layers] + [layer.lora_B[name].weight for layer in layers]
    return weights, [layer.scaling[name] for layer in layers]


def join_adapters(weights: Sequence[Tensor], scales: Sequence[float], dtype: torch.dtype) -> Adapter | None:
    """From what `active_weights` returns."""
    if not scales:
        return None
    downs, ups = weights[: len(scales)], weights[len(scales) :]
    down_RI = torch.cat([down * scale for down, scale in zip(downs, scales, strict=True)])
    up_OR = torch.block_diag(*(up.to(dtype) for up in ups))
    return Adapter(down_RI.to(dtype).T, up_OR.T)
