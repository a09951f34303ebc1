"""Fewer passes over memory, weights in the layout that the processor multiplies, and independent work in threads."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ton_pipeline.packed.attention import Branch, TreeLayout, register_attention
from ton_pipeline.packed.backends import lora
from ton_pipeline.packed.backends.cpu import llama_layer, onednn, softmax, threads
from ton_pipeline.packed.backends.cpu.attention import block_attention, tower_attention
from ton_pipeline.packed.backends.cpu.dividing import score_in_parts
from ton_pipeline.packed.backends.cpu.frozen_tower import tower_forwards
from ton_pipeline.packed.backends.cpu.fused_linear import FusedLinear, LinearGroup
from ton_pipeline.packed.backends.plain import Backend, Score
from ton_pipeline.packed.family import ModelFamily
from ton_pipeline.packed.forwards import Forward, set_forward, temporary_forwards
from ton_pipeline.packed.packing import Pack, Row

MERGING_STEPS = 64
"""From this many decoding steps on, merging an adapter takes less time than its own two matmuls."""
FUSED_PASS_DTYPES = (torch.bfloat16,)
"""The precisions in which training passes and vision towers use `FusedLinear` too. Float32 has not been measured."""


class CpuBackend(Backend):
    attention = register_attention("ton_cpu", tower_attention)

    def __init__(self, model: Any, family: ModelFamily, *, frozen_tower: bool) -> None:
        super().__init__(model, family, frozen_tower=frozen_tower)
        self._frozen_tower = frozen_tower
        self._tower_forwards = tower_forwards(family.vision(model.model) if frozen_tower else [])
        self._frozen_copies: dict[tuple[LinearGroup, torch.dtype], FusedLinear] = {}
        if onednn.is_faster():
            onednn.use_in(model)
        layers = list(self._language_model.layers)
        self._llama_layers = layers if all(map(llama_layer.fits, layers)) else []
        for layer in self._llama_layers:
            set_forward(layer, llama_layer.forward)

    def encode_images(self, encode: Callable[[Path], Tensor], images: Sequence[Path]) -> list[Tensor]:
        if torch.is_grad_enabled() and not self._frozen_tower:
            return super().encode_images(encode, images)
        with temporary_forwards(self._tower_forwards if self._fuses_passes() else {}):
            return threads.in_parallel(encode, images)

    def tree_layout(self, branches: Sequence[Branch], is_image_T: Tensor, device: torch.device) -> TreeLayout:
        return TreeLayout(branches, is_image_T, device, block_attention)

    def run_pass(self, score: Score, rows: Sequence[Row], pack: Pack, *, divisible: bool) -> Tensor:
        """Where only adapters are trained, Llama layers are fused, and parts of the tree run in parallel."""
        layers = self._llama_layers
        if not (layers and self._fuses_passes() and all(map(_has_only_frozen_weights, layers))):
            return score(rows)
        dtype = self._language_model.norm.weight.dtype
        linears = {
            layer: [self._fused(group, dtype).with_gradients for group in llama_layer.linear_groups(layer)]
            for layer in layers
        }
        fused_score = functools.partial(score, linears=linears)
        if not divisible or self._rope_follows_length:
            return fused_score(rows)
        trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        return score_in_parts(fused_score, rows, pack, trained)

    def token_log_probs(self, logits_CV: Tensor, tokens_C: Tensor, temperature: float) -> Tensor:
        if logits_CV.dtype == torch.bfloat16:
            return softmax.token_log_probs(logits_CV, tokens_C, temperature)
        return super().token_log_probs(logits_CV, tokens_C, temperature)

    def decoding_forwards(self, max_tokens: int) -> dict[nn.Module, Forward]:
        """A step multiplies a few rows by every weight, so its time goes on what happens around each matmul."""
        if not all(weight.is_floating_point() for weight in self._language_model.parameters()):  # 4-bit weights
            return super().decoding_forwards(max_tokens)
        fused = functools.partial(self._decoding_linear, max_tokens=max_tokens)
        forwards: dict[nn.Module, Forward] = {self._model.lm_head: fused((self._model.lm_head,))}
        if not self._llama_layers:
            return forwards | {layer: fused((layer,)) for layer in _linear_layers(self._language_model)}
        linears = {layer: list(map(fused, llama_layer.linear_groups(layer))) for layer in self._llama_layers}
        return forwards | {layer: functools.partial(llama_layer.forward, layer, linears=linears) for layer in linears}

    def _decoding_linear(self, group: LinearGroup, max_tokens: int) -> Forward:
        """An adapter is merged into the copy only in float32. bfloat16 would round a young one away."""
        dtype = self._compute_dtype()
        adapter = lora.adapter_of(group, dtype)
        if adapter and dtype == torch.float32 and max_tokens >= MERGING_STEPS:
            self._frozen_copies.pop((group, dtype), None)  # one copy of the weights at a time
            return FusedLinear(group, dtype, merged=adapter)
        return functools.partial(self._fused(group, dtype), adapter=adapter)

    def _fused(self, group: LinearGroup, dtype: torch.dtype) -> FusedLinear:
        """A copy of frozen weights is kept for later calls."""
        if not _is_frozen(group):
            return FusedLinear(group, dtype)
        if (group, dtype) not in self._frozen_copies:
            self._frozen_copies[group, dtype] = FusedLinear(group, dtype)
        return self._frozen_copies[group, dtype]

    def _fuses_passes(self) -> bool:
        """Among ranks, a copy of the weights would undo their sharding."""
        return self._language_model.norm.weight.dtype in FUSED_PASS_DTYPES and not threads.is_distributed()


def _is_frozen(layers: Sequence[nn.Module]) -> bool:
    return not any(lora.base_of(layer).weight.requires_grad for layer in layers)


def _has_only_frozen_weights(layer: nn.Module) -> bool:
    """Apart from its adapters."""
    return _is_frozen([*_linear_layers(layer), *llama_layer.norms(layer)])


def _linear_layers(parent: nn.Module) -> Iterator[nn.Module]:
    """A LoRA layer counts as one."""
    for child in parent.children():
        if isinstance(child, nn.Linear) or lora.is_lora(child):
            yield child
        else:
            yield from _linear_layers(child)
