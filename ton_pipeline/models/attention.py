"""An attention function that hands the work to a layout, which knows what each token may see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "ton"
BLOCK_TOKENS = 256
"""Short branches share one masked call up to this many queries. A longer branch gets a causal call of its own."""


class Layout(Protocol):
    def attend(self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, scale: float) -> Tensor:
        """Returns [1, T, H, D]. H counts query heads and K key heads."""


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if layout is None:  # a vision layer, or a plain call of the model
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    layer: Any = module.layer_idx
    return layout.attend(layer, query, key, value, options["scaling"]), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)


@dataclass(frozen=True)
class Branch:
    """A path from a root of the tree, whose last `new` tokens no earlier branch has."""

    path: Tensor
    new: int


class TreeLayout:
    """Each token of a packed row sees its ancestors. The cost grows with the branches, not with their square."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        blocks: list[list[Branch]] = []
        self._queries: list[int] = []
        for branch in branches:
            if blocks and self._queries[-1] + branch.new <= BLOCK_TOKENS:
                blocks[-1].append(branch)
                self._queries[-1] += branch.new
            else:
                blocks.append([branch])
                self._queries.append(branch.new)
        keys = [torch.cat([branch.path for branch in block]).unique() for block in blocks]
        self._masks = [_mask(block, seen, device) for block, seen in zip(blocks, keys, strict=True)]
        self._key_counts = [len(seen) for seen in keys]
        self._keys = torch.cat(keys).to(device)

    def attend(self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, scale: float) -> Tensor:
        # Under autocast the rotary embedding leaves queries and keys wider than the values.
        queries = query_1HTD.to(value_1KTD.dtype).split(self._queries, dim=2)
        keys = key_1KTD.to(value_1KTD.dtype).index_select(2, self._keys).split(self._key_counts, dim=2)
        values = value_1KTD.index_select(2, self._keys).split(self._key_counts, dim=2)
        outputs = [_attend(*block, scale) for block in zip(queries, keys, values, self._masks, strict=True)]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _mask(block: list[Branch], keys: Tensor, device: torch.device) -> Tensor | None:
    if len(block) == 1:
        return None
    rows = [torch.isin(keys, branch.path) & (keys <= branch.path[-branch.new :, None]) for branch in block]
    return torch.cat(rows).to(device)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if query.is_cuda:  # CUDA's masked kernel needs as many key heads as query heads
        repeats = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    if mask is None and query.shape[2] == key.shape[2]:
        return scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=not query.is_cuda
        )
    # On CUDA this bias picks a kernel that never builds the mask.
    mask = causal_lower_right(query.shape[2], key.shape[2]) if mask is None else mask
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=not query.is_cuda)
