"""Attention over a prefix tree. transformers' layers hand the work to a layout, which knows what each token may see.

Shapes: T tokens, H query heads, K key heads, D a head's depth.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ton_pipeline.packed.linear_attention import Pieces, Recurrence, Updates

BLOCK_TOKENS = 256
"""Short branches share one masked call up to this many queries. A longer branch gets a causal call of its own."""
BlockAttention = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor]
"""A function that computes what `masked_attention` does."""


class AttentionSpec(NamedTuple):
    """A layer's scale, sliding window and image masking."""

    scale: float
    window: int | None = None
    """A token sees only this many of the last tokens on its path, itself among them."""
    whole_images: bool = False
    """An image's tokens also see its later ones."""


class Layout(Recurrence, Protocol):
    """How the tokens of a packed row relate: as a tree in a pass, or as the newest tokens of a cache in decoding."""

    def attend(
        self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """Returns [1, T, H, D]."""


def register_attention(name: str, without_layout: Callable[..., tuple[Tensor, None]] = sdpa_attention_forward) -> str:
    """Registers an attention implementation with transformers, and returns its name.

    `without_layout` serves the calls that bring no layout: those of a vision tower, and ordinary calls of the model.
    """

    def attention(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        layout: Layout | None = options.pop("layout", None)
        if layout is None:
            return without_layout(module, query, key, value, attention_mask, **options)
        layer: Any = module.layer_idx
        whole_images = vars(module).get("sees_whole_images", False)
        spec = AttentionSpec(options["scaling"], options.get("sliding_window"), whole_images)
        return layout.attend(layer, query, key, value, spec), None

    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, sdpa_mask)
    return name


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """softmax(scale Q Kᵀ) V over the keys that `mask` allows. None stands for `causal_mask`."""
    if mask is None and query.shape[2] != key.shape[2]:  # torch's `is_causal` would align the queries at the top
        mask = causal_mask(query, key)
    grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
    )


def causal_mask(query: Tensor, key: Tensor) -> Tensor:
    """For queries that are the last of the keys."""
    queries, keys = query.shape[2], key.shape[2]
    return torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)


@dataclass(frozen=True)
class Branch:
    """A path from a root of the tree, whose last `new` tokens no earlier branch has."""

    path: Tensor
    new: int


class TreeLayout:
    """The layout of a pass: each token attends to the keys on its path from the root.

    The branches go in blocks, so no mask spans the whole tree, and the cost grows with the number of branches and not
    with its square.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        is_image_T: Tensor,
        device: torch.device,
        attention: BlockAttention = masked_attention,
    ) -> None:
        self._branches, self._is_image_T, self._device, self._attention = branches, is_image_T, device, attention
        self._longest = max(len(branch.path) for branch in branches)
        self._has_images = bool(is_image_T.any())
        self._blocks: dict[tuple[int | None, bool], _Blocks] = {}

    def attend(
        self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, spec: AttentionSpec
    ) -> Tensor:
        # Under autocast the rotary embedding leaves queries and keys wider than the values.
        query_1HTD, key_1KTD = query_1HTD.to(value_1KTD.dtype), key_1KTD.to(value_1KTD.dtype)
        blocks = self.blocks(*self._masking(spec))
        return blocks.attend(self._attention, query_1HTD, key_1KTD, value_1KTD, spec.scale)

    def _masking(self, spec: AttentionSpec) -> tuple[int | None, bool]:
        """The layer's window and image masking, where they make a difference in this tree."""
        window = spec.window if spec.window and spec.window < self._longest else None
        return window, spec.whole_images and self._has_images

    def blocks(self, window: int | None = None, whole_images: bool = False) -> "_Blocks":
        if (window, whole_images) not in self._blocks:
            # An image's tokens get its number, and all others 0.
            image_T = (~self._is_image_T).cumsum(0).add(1) * self._is_image_T if whole_images else None
            self._blocks[window, whole_images] = _Blocks(self._branches, self._device, window, image_T)
        return self._blocks[window, whole_images]

    @functools.cached_property
    def pieces(self) -> Pieces:
        """The tree as linear attention needs it."""
        parents = []
        for branch in self._branches:
            parents_on_path = [-1, *branch.path[:-1].tolist()]
            parents += parents_on_path[-branch.new :]
        return Pieces(parents, {int(branch.path[-1]) for branch in self._branches}, self._device)

    def recent(self, layer: int, inputs_TC: Tensor, count: int) -> Sequence[Tensor]:
        return self.pieces.recent(inputs_TC, count)

    def recur(self, layer: int, updates: Updates) -> Tensor:
        return self.pieces.recur(updates)[0]


class _Blocks:
    """Runs of neighbouring branches, each with the keys that it sees and its mask."""

    def __init__(
        self, branches: Sequence[Branch], device: torch.device, window: int | None, image_T: Tensor | None
    ) -> None:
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
        masks = (_mask(block, seen, window, image_T) for block, seen in zip(blocks, keys, strict=True))
        self._masks = [None if mask is None else mask.to(device) for mask in masks]
        self._key_counts = [len(seen) for seen in keys]
        self._keys = torch.cat(keys).to(device)

    def attend(
        self, attention: BlockAttention, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, scale: float
    ) -> Tensor:
        queries = query_1HTD.split(self._queries, dim=2)
        keys = key_1KTD.index_select(2, self._keys).split(self._key_counts, dim=2)
        values = value_1KTD.index_select(2, self._keys).split(self._key_counts, dim=2)
        outputs = [attention(*block, scale) for block in zip(queries, keys, values, self._masks, strict=True)]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _mask(block: list[Branch], keys: Tensor, window: int | None, image_T: Tensor | None) -> Tensor | None:
    """Which of the block's keys each of its queries sees. None stands for a causal mask."""
    if len(block) == 1 and not window and (image_T is None or not image_T[keys[-block[0].new :]].any()):
        return None
    rows = []
    for branch in block:
        queries = branch.path[-branch.new :, None]
        seen = keys <= queries
        if image_T is not None:
            seen |= (image_T[keys] == image_T[queries]) & (image_T[keys] > 0)
        if window:
            seen &= torch.searchsorted(branch.path, queries) - torch.searchsorted(branch.path, keys) < window
        rows.append(seen & torch.isin(keys, branch.path))
    return torch.cat(rows)
