"""Saves each edited neuron as one more rank of a LoRA adapter."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import Tensor

from ton_pipeline.choosing.slot import Slot
from ton_pipeline.runtime.store.files import read_json, write_json

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def save_as_adapter(slots: Sequence[Slot], model: Any, base_name: str, earlier: Path | None, folder: Path) -> None:
    """`earlier` is the adapter that was merged into the model, if any was. The new one takes its place."""
    mlp = next(name for name, module in model.named_modules() if module is slots[0].mlp)
    if earlier:
        shutil.copytree(earlier, folder)
        weights, config = load_file(folder / WEIGHTS), read_json(folder / CONFIG)
        scale, rank = config["lora_alpha"] / config["r"], config["r"] + len(slots)
    else:
        layers = [f"{mlp}.{layer}" for layer in slots[0].weights()]
        LoraConfig(target_modules="|".join(layers), base_model_name_or_path=base_name).save_pretrained(folder)
        weights, config = _of_rank_zero(model, layers), read_json(folder / CONFIG)
        scale, rank = 1, len(slots)
    for slot in slots:
        _add_rank(weights, slot.index, {f"{mlp}.{layer}": change / scale for layer, change in slot.changes().items()})
    save_file(weights, folder / WEIGHTS, {"format": "pt"})
    write_json(folder / CONFIG, config | {"r": rank, "lora_alpha": round(scale * rank)})


def _add_rank(weights: dict[str, Tensor], neuron: int, changes: dict[str, Tensor]) -> None:
    for key, weight in weights.items():
        is_a = "lora_A" in key
        added = weight.new_zeros(weight.shape[1] if is_a else weight.shape[0])
        if layer := next((name for name in changes if f".{name}." in key), None):
            # One factor picks the neuron, which is a column of `down_proj` and a row of the others.
            if is_a == layer.endswith("down_proj"):
                added[neuron] = 1
            else:
                added.copy_(changes[layer])
        weights[key] = torch.cat([weight, added[None]]) if is_a else torch.cat([weight, added[:, None]], dim=1)


def _of_rank_zero(model: Any, layers: list[str]) -> dict[str, Tensor]:
    weights = {}
    for name in layers:
        outputs, inputs = model.get_submodule(name).weight.shape
        weights[f"base_model.model.{name}.lora_A.weight"] = torch.zeros(0, inputs)
        weights[f"base_model.model.{name}.lora_B.weight"] = torch.zeros(outputs, 0)
    return weights
