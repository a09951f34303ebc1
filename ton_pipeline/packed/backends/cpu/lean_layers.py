"""Lean stand-ins for a model's linear layers. The real weights are never touched.

A decoding step multiplies a few rows by every weight, so its time goes on what happens around each product: PEFT's
bookkeeping, casts, and on a CPU the rearranging of the weight. The stand-ins do those once.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ton_pipeline.packed.backends.cpu import llama_layer
from ton_pipeline.packed.backends.cpu.adapters import adapter_of, base_of
from ton_pipeline.packed.backends.cpu.frozen_tower import FrozenTower
from ton_pipeline.packed.backends.cpu.llama_layer import Product, Products
from ton_pipeline.packed.backends.cpu.projection import Adapted, Projection
from ton_pipeline.packed.backends.cpu.threads import among_ranks

MERGING_STEPS = 64
"""From this many steps on, merging an adapter takes less time than its own two products."""
IN_PASSES = (torch.bfloat16,)
"""The precisions in which training passes and vision towers have stand-ins too. Float32 has not been measured."""
Group = tuple[nn.Module, ...]


class _StandIn(nn.Module):
    def __init__(self, layer: nn.Module, product: Product) -> None:
        super().__init__()
        self._product, self._forward_hooks = product, layer._forward_hooks  # a head's trained token rows

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product(inputs)


class LeanLayers:
    """The stand-ins of a language model and its head. Those of frozen weights are kept between uses."""

    def __init__(self, model: nn.Module, language_model: Any, towers: Sequence[nn.Module] = ()) -> None:
        self._model, self._language_model, self._tower = model, language_model, FrozenTower(towers)
        self._kept: dict[tuple[Group, torch.dtype], Projection] = {}

    @contextmanager
    def for_decoding(self, steps: int, *, may_round: bool = False) -> Iterator[dict[nn.Module, list[Adapted]]]:
        """For enough `steps` a CPU merges the adapters: into float32 weights, and if it `may_round` into bfloat16."""
        head: Any = self._model.lm_head
        device = head.weight.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
        merging = device == "cpu" and (dtype == torch.float32 or may_round) and steps >= MERGING_STEPS

        def product(group: Group) -> Adapted:
            adapter = adapter_of(group, torch.float32 if device == "cpu" else dtype)
            if adapter and merging and base_of(group[0]).weight.dtype == dtype:
                self._kept.pop((group, dtype), None)
                return Adapted(Projection(group, dtype, adapter), None)
            return Adapted(self._projection(group, dtype), adapter)

        products = {layer: list(map(product, llama_layer.projections(layer))) for layer in self._whole_layers()}
        places = [(self._model, "lm_head", head), *(() if products else _linear_layers(self._language_model))]
        try:
            for parent, name, layer in places:
                setattr(parent, name, _StandIn(layer, product((layer,))))
            yield products
        finally:
            for parent, name, layer in places:
                setattr(parent, name, layer)

    def for_a_pass(self) -> Products | None:
        """Only adapters get gradients through these. A copy of the weights would undo their sharding among ranks."""
        layers, dtype = self._whole_layers(), self._language_model.norm.weight.dtype
        groups = {layer: llama_layer.projections(layer) for layer in layers}
        frozen = all(_frozen(each) for layer in layers for each in (*groups[layer], llama_layer.norms(layer)))
        if not layers or among_ranks() or dtype not in IN_PASSES or not frozen:
            return None
        return {layer: [self._projection(each, dtype).in_a_pass for each in own] for layer, own in groups.items()}

    def for_a_frozen_tower(self) -> AbstractContextManager[None]:
        weight = self._language_model.norm.weight
        return (
            self._tower.in_use() if weight.is_cpu and weight.dtype in IN_PASSES and not among_ranks() else nullcontext()
        )

    def _whole_layers(self) -> list[nn.Module]:
        layers = list(self._language_model.layers)
        if not all(map(llama_layer.fits, layers)):
            return []
        for layer in layers:
            llama_layer.accept_products(layer)
        return layers

    def _projection(self, group: Group, dtype: torch.dtype) -> Projection:
        if not _frozen(group):
            return Projection(group, dtype)
        if (group, dtype) not in self._kept:
            self._kept[group, dtype] = Projection(group, dtype)
        return self._kept[group, dtype]


def _frozen(group: Group) -> bool:
    return not any(base_of(layer).weight.requires_grad for layer in group)


def _linear_layers(parent: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    for name, child in parent.named_children():
        if isinstance(child, nn.Linear) or hasattr(child, "lora_A"):
            yield parent, name, child
        else:
            yield from _linear_layers(child)
