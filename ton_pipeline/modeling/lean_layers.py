"""Lean stand-ins for a model's linear layers, for decoding. The real weights are never touched.

A decoding step multiplies a few rows by every weight, so its time goes on what happens around each product: PEFT's
bookkeeping, casts, and on a CPU the rearranging of the weight. The stand-ins do those once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

MERGING_STEPS = 64
"""From this many steps on, merging an adapter takes less time than its own two products."""


class _Lean(nn.Module):
    def __init__(self, layer: Any, dtype: torch.dtype, *, merged: bool) -> None:
        super().__init__()
        base = getattr(layer, "base_layer", layer)
        self.frozen = not base.weight.requires_grad and not merged
        self._dtype, self._four_bit = dtype, None if base.weight.is_floating_point() else base.forward
        self._weight = base.weight.detach() if self._four_bit else base.weight.detach().to(dtype)
        self._bias = None if base.bias is None else base.bias.detach().to(dtype)
        self._adapter: tuple[Tensor, Tensor] | None = None
        self._forward_hooks = layer._forward_hooks  # a head's trained token rows
        if merged:
            self._weight = torch.addmm(self._weight, *(each.T for each in _adapter(layer, dtype)[::-1]))
        if not self._four_bit and _can_rearrange(self._weight):
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, 16)

    def follow(self, layer: Any) -> None:
        self._adapter = _adapter(layer, self._dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).to(self._dtype)
        if self._four_bit:
            outputs: Tensor = self._four_bit(rows)
        elif self._weight.is_mkldnn:
            outputs = torch.ops.mkldnn._linear_pointwise(rows, self._weight, self._bias, "none", [], "")
        else:
            outputs = nn.functional.linear(rows, self._weight, self._bias)
        if self._adapter:
            outputs.addmm_(rows @ self._adapter[0], self._adapter[1])
        return outputs.view(*inputs.shape[:-1], -1)


def _adapter(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight * layer.scaling["default"]
    return down.detach().T.to(dtype), up.detach().T.to(dtype)


def _can_rearrange(weight: Tensor) -> bool:
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class LeanLayers:
    """The stand-ins of a language model and its head. Those of frozen weights are kept between uses."""

    def __init__(self, model: nn.Module, language_model: nn.Module) -> None:
        self._model, self._language_model = model, language_model
        self._kept: dict[tuple[nn.Module, torch.dtype], _Lean] = {}

    @contextmanager
    def in_place(self, steps: int) -> Iterator[None]:
        """An adapter is merged in float32 alone: added to a bfloat16 weight, a young one would be rounded away."""
        head: Any = self._model.lm_head
        places = [(self._model, "lm_head", head), *_linear_layers(self._language_model)]
        device = head.weight.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
        merging = device == "cpu" and dtype == torch.float32 and steps >= MERGING_STEPS
        try:
            for parent, name, layer in places:
                adapted = hasattr(layer, "lora_A")
                merged = adapted and merging and layer.get_parameter("base_layer.weight").dtype == torch.float32
                lean = self._kept.pop((layer, dtype), None)
                lean = lean if lean and not merged else _Lean(layer, dtype, merged=merged)
                if lean.frozen:
                    self._kept[layer, dtype] = lean
                if adapted and not merged:
                    lean.follow(layer)
                setattr(parent, name, lean)
            yield
        finally:
            for parent, name, layer in places:
                setattr(parent, name, layer)


def _linear_layers(parent: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    for name, child in parent.named_children():
        if isinstance(child, nn.Linear) or hasattr(child, "lora_A"):
            yield parent, name, child
        else:
            yield from _linear_layers(child)
