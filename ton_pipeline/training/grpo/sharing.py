"""Hands the weights that are being trained to vLLM, as `save_pretrained` would write them with the adapter merged.

vLLM reads a family's published format. transformers renames those tensors when it loads them, and stacks the experts.
"""

import re
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ton_pipeline.engines.shared_weights import SharedWeights
from ton_pipeline.models.loading import unwrapped
from ton_pipeline.training import ranks
from ton_pipeline.training.weights import whole_weights

_LAYER = re.compile(r".*?\.\d+\.|")
"""A tensor's name up to the number of its layer, or nothing."""


def room_for(model: Any, folder: Path) -> SharedWeights:
    shapes = {
        name: torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        for layer in _layers(model)
        for name, weight in layer.items()
    }
    return SharedWeights(folder, revert_weight_conversion(unwrapped(model), shapes))


@torch.no_grad()
def share(model: Any, shared: SharedWeights | None) -> None:
    """Every rank takes part, and those that have an engine keep the weights."""
    plain = unwrapped(model)
    adapted = {f"{name}.weight": module for name, module in plain.named_modules() if isinstance(module, LoraLayer)}
    for layer in _layers(model):
        weights = {name: ranks.whole(weight) for name, weight in layer.items()}
        if shared:
            for name in weights.keys() & adapted.keys():
                weights[name] = weights[name] + adapted[name].get_delta_weight("default")
            for name, weight in revert_weight_conversion(plain, weights).items():
                shared.places[name].copy_(weight)


def _layers(model: Any) -> list[dict[str, Tensor]]:
    """The tensors beneath any adapter, under their names without it, a layer at a time."""
    layers: dict[str, dict[str, Tensor]] = {}
    for name, weight in whole_weights(unwrapped(model)).items():
        if ".lora_" not in name:
            layers.setdefault(_LAYER.findall(name)[0], {})[name.replace(".base_layer.", ".")] = weight
    return list(layers.values())
