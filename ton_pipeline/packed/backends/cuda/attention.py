"""One call of the variable-length kernel in each layer: for a tree's branches, and for a vision tower's windows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ton_pipeline.packed.attention import AttentionSpec, Branch, TreeLayout, masked_attention
from ton_pipeline.packed.backends.cuda import varlen

TOWER_ATTENTION = "ton_flash"
"""A Qwen vision tower passes all the windows of a layer in one call only to an attention with `flash` in its name."""


class VarlenLayout(TreeLayout):
    """Each branch is one sequence of the kernel, with its path as the keys.

    Where `kernel_for` finds no kernel, or a layer's mask is more than causal, the branches go in blocks.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        is_image_T: Tensor,
        device: torch.device,
        kernel_for: Callable[[torch.device, torch.dtype, int], varlen.Kernel | None],
    ) -> None:
        super().__init__(branches, is_image_T, device, _block_attention)
        self._kernel_for = kernel_for

    def attend(
        self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, spec: AttentionSpec
    ) -> Tensor:
        kernel = self._kernel_for(value_1KTD.device, value_1KTD.dtype, value_1KTD.shape[-1])
        if kernel is None or any(self._masking(spec)):
            return super().attend(layer, query_1HTD, key_1KTD, value_1KTD, spec)
        query_THD, key_TKD, value_TKD = _tokens_first(query_1HTD, key_1KTD, value_1KTD)
        places_S, lengths = self._paths
        key_SKD, value_SKD = key_TKD.index_select(0, places_S), value_TKD.index_select(0, places_S)
        return kernel(query_THD.contiguous(), key_SKD, value_SKD, lengths, spec.scale)[None]

    @functools.cached_property
    def _paths(self) -> tuple[Tensor, varlen.Lengths]:
        """The places of all the branches' keys, one path after another, and the lengths that divide them."""
        paths = [branch.path for branch in self._branches]
        queries = [branch.new for branch in self._branches]
        return torch.cat(paths).to(self._device), varlen.Lengths.of(queries, list(map(len, paths)), self._device)


def _block_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """CUDA's masked kernel needs as many key heads as query heads."""
    repeats = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    return masked_attention(query, key, value, mask, scale)


def _tokens_first(query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor) -> list[Tensor]:
    """Each as [T, heads, D] in the values' precision. Under autocast the rotary embedding widens the other two."""
    return [each[0].transpose(0, 1).to(value_1KTD.dtype) for each in (query_1HTD, key_1KTD, value_1KTD)]


def join_windows(towers: Sequence[Any]) -> None:
    """Makes each layer of these vision towers attend in one call, where it would make one for each window."""
    for tower in towers:
        tower.config._attn_implementation = TOWER_ATTENTION


def _tower_attention(
    module: nn.Module, query_1HTD: Tensor, key_1HTD: Tensor, value_1HTD: Tensor, **options: Any
) -> tuple[Tensor, None]:
    ends, longest = options["cu_seq_lens_q"].int(), int(options["max_length_q"])
    lengths = varlen.Lengths(ends, ends, longest, longest, causal=False)
    kernel = varlen.kernel_for(value_1HTD.device, value_1HTD.dtype, value_1HTD.shape[-1]) or varlen.one_by_one
    query, key, value = _tokens_first(query_1HTD, key_1HTD, value_1HTD)
    return kernel(query, key, value, lengths, options["scaling"]), None


AttentionInterface.register(TOWER_ATTENTION, _tower_attention)
