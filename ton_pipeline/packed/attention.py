"""An attention function that hands the work to a layout, which knows what each token may see."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ton_pipeline.packed.linear_attention import Pieces, Recurrence, Updates
from ton_pipeline.packed.varlen import Kernel, Lengths, kernel_for, one_by_one

NAME = "ton"
TOWER = "ton_flash"
"""For a Qwen vision tower. Only an attention with `flash` in its name gets all the windows of a layer in one call."""
BLOCK_TOKENS = 256
"""Short branches share one masked call up to this many queries. A longer branch gets a causal call of its own."""
SCORES = 2**20
"""The most attention scores that are worked on at once, so that they stay in the processor's cache."""
AMX = torch.backends.mkldnn.is_available() and torch.cpu._is_amx_tile_supported()


class Sight(NamedTuple):
    """How one layer attends."""

    scale: float
    window: int | None = None
    """A token sees only this many of the last tokens on its path, itself among them."""
    whole_images: bool = False
    """An image's tokens also see its later ones."""


class Layout(Recurrence, Protocol):
    def attend(self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, sight: Sight) -> Tensor:
        """Returns [1, T, H, D]. H counts query heads and K key heads."""


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if layout is None:  # a vision layer, or a plain call of the model
        sees_all = attention_mask is None and not options.get("is_causal", getattr(module, "is_causal", True))
        if sees_all and _products_are_faster(query, key, value):
            return _by_products(query, key, value, None, options["scaling"]).transpose(1, 2).contiguous(), None
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    layer: Any = module.layer_idx
    sight = Sight(options["scaling"], options.get("sliding_window"), vars(module).get("sees_whole_images", False))
    return layout.attend(layer, query, key, value, sight), None


def _tower_attention(
    module: nn.Module, query_1HTD: Tensor, key_1HTD: Tensor, value_1HTD: Tensor, **options: Any
) -> tuple[Tensor, None]:
    ends, longest = options["cu_seq_lens_q"].int(), int(options["max_length_q"])
    kernel = kernel_for(value_1HTD.device, value_1HTD.dtype, value_1HTD.shape[-1]) or one_by_one
    query, key, value = (each[0].transpose(0, 1).to(value_1HTD.dtype) for each in (query_1HTD, key_1HTD, value_1HTD))
    return kernel(query, key, value, Lengths(ends, ends, longest, longest, causal=False), options["scaling"]), None


AttentionInterface.register(NAME, _attention)
AttentionInterface.register(TOWER, _tower_attention)
AttentionMaskInterface.register(NAME, sdpa_mask)


@dataclass(frozen=True)
class Branch:
    """A path from a root of the tree, whose last `new` tokens no earlier branch has."""

    path: Tensor
    new: int


class TreeLayout:
    """Each token of a packed row sees its ancestors: softmax(scale q Kᵀ) V, over the keys on its path from the root.

    The cost grows with the branches, not with their square. On a GPU each branch is one sequence of a variable-length
    kernel, with its path as the keys, so a layer makes one call whatever the tree's shape. Where there is no such
    kernel, as on a CPU, or where a layer's mask is more than causal, the branches go in blocks.
    """

    def __init__(
        self, branches: Sequence[Branch], is_image_T: Tensor, device: torch.device, kernel: Kernel | None = None
    ) -> None:
        self._branches, self._is_image_T, self._device, self._kernel = branches, is_image_T, device, kernel
        self._longest, self._has_images = max(len(branch.path) for branch in branches), bool(is_image_T.any())
        self._blocks: dict[tuple[int | None, bool], _Blocks] = {}

    def blocks(self, window: int | None = None, whole_images: bool = False) -> "_Blocks":
        if (window, whole_images) not in self._blocks:
            # An image's tokens get its number, and all others 0.
            image_T = (~self._is_image_T).cumsum(0).add(1) * self._is_image_T if whole_images else None
            self._blocks[window, whole_images] = _Blocks(self._branches, self._device, window, image_T)
        return self._blocks[window, whole_images]

    @functools.cached_property
    def pieces(self) -> Pieces:
        parents = [parent for each in self._branches for parent in [-1, *each.path.tolist()][-each.new - 1 : -1]]
        return Pieces(parents, {int(each.path[-1]) for each in self._branches}, self._device)

    def recent(self, layer: int, inputs_TC: Tensor, count: int) -> Sequence[Tensor]:
        return self.pieces.recent(inputs_TC, count)

    def recur(self, layer: int, updates: Updates) -> Tensor:
        return self.pieces.recur(updates)[0]

    @functools.cached_property
    def _paths(self) -> tuple[Tensor, Lengths]:
        paths, new = [branch.path for branch in self._branches], [branch.new for branch in self._branches]
        return torch.cat(paths).to(self._device), Lengths.of(new, list(map(len, paths)), self._device)

    def attend(self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, sight: Sight) -> Tensor:
        scale, whole_images = sight.scale, sight.whole_images and self._has_images
        window = sight.window if sight.window and sight.window < self._longest else None
        # Under autocast the rotary embedding leaves queries and keys wider than the values.
        query_1HTD, key_1KTD = query_1HTD.to(value_1KTD.dtype), key_1KTD.to(value_1KTD.dtype)
        kernel = self._kernel or kernel_for(value_1KTD.device, value_1KTD.dtype, value_1KTD.shape[-1])
        if kernel is None or window or whole_images:
            return self.blocks(window, whole_images).attend(query_1HTD, key_1KTD, value_1KTD, scale)
        places_S, lengths = self._paths
        key_SKD, value_SKD = (each[0].transpose(0, 1).index_select(0, places_S) for each in (key_1KTD, value_1KTD))
        return kernel(query_1HTD[0].transpose(0, 1).contiguous(), key_SKD, value_SKD, lengths, scale)[None]


class _Blocks:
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

    def attend(self, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, scale: float) -> Tensor:
        queries = query_1HTD.split(self._queries, dim=2)
        keys = key_1KTD.index_select(2, self._keys).split(self._key_counts, dim=2)
        values = value_1KTD.index_select(2, self._keys).split(self._key_counts, dim=2)
        outputs = [_attend(*block, scale) for block in zip(queries, keys, values, self._masks, strict=True)]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _mask(block: list[Branch], keys: Tensor, window: int | None, image_T: Tensor | None) -> Tensor | None:
    """None stands for a causal mask."""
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


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if _products_are_faster(query, key, value):
        return _by_products(query, key, value, _causal(query, key) if mask is None else mask, scale)
    if query.is_cuda:  # CUDA's masked kernel needs as many key heads as query heads
        repeats = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    before = key.shape[2] - query.shape[2]
    # The CPU's kernel passes over hidden keys only in a square, so a long branch gets blank queries for its prompt.
    long = 2 * before if AMX and value.dtype == torch.bfloat16 else 2 * max(before, BLOCK_TOKENS)
    if mask is None and (not before or (query.is_cpu and query.shape[2] > long)):
        square = pad(query, (0, 0, before, 0)) if before else query
        output = scaled_dot_product_attention(square, key, value, is_causal=True, scale=scale, enable_gqa=query.is_cpu)
        return output[:, :, before:]
    mask = _causal(query, key) if mask is None else mask
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=not query.is_cuda)


def _causal(query: Tensor, key: Tensor) -> Tensor:
    """The queries are the last of the keys."""
    queries, keys = query.shape[2], key.shape[2]
    return torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)


def _products_are_faster(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The CPU's fused kernel gains from bfloat16 only with AMX, and only forward. Products keep their scores."""
    most = SCORES // 4 if value.requires_grad else 0 if AMX else SCORES
    return value.is_cpu and value.dtype == torch.bfloat16 and query.shape[2] * key.shape[2] <= most


def _by_products(query_BHQD: Tensor, key_BKCD: Tensor, value_BKCD: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    queries, columns, depth = query_BHQD.shape[2], *key_BKCD.shape[2:]
    keys, values = (each.to(value_BKCD.dtype).reshape(-1, columns, depth) for each in (key_BKCD, value_BKCD))
    grouped = (query_BHQD * scale).to(values.dtype).reshape(len(keys), -1, depth)  # the heads of one key, stacked
    bias = (
        None if mask is None else torch.where(mask, 0.0, -torch.inf).to(values).repeat(grouped.shape[1] // queries, 1)
    )
    size, outputs = max(1, SCORES // (grouped.shape[1] * columns)), []
    for query, key, value in zip(grouped.split(size), keys.split(size), values.split(size), strict=True):
        scores = query @ key.mT
        outputs.append((scores if bias is None else scores.add_(bias)).softmax(-1) @ value)
    return torch.cat(outputs).view(query_BHQD.shape)
