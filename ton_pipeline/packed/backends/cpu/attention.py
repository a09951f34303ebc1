"""Attention on a CPU: plain matmuls where they beat torch's fused kernel, and causal squares for long branches."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ton_pipeline.packed.attention import causal_mask, masked_attention

SCORES = 2**20
"""The most attention scores that are worked on at once, so that they stay in the processor's cache."""
SQUARE_TOKENS = 256
"""A branch is padded to a square only if it has over twice this many queries, or has AMX to run on."""
AMX = torch.backends.mkldnn.is_available() and torch.cpu._is_amx_tile_supported()


def block_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """What `masked_attention` computes."""
    if _matmuls_are_faster(query, key, value):
        return by_matmuls(query, key, value, causal_mask(query, key) if mask is None else mask, scale)
    # The fused kernel skips hidden keys only in a square, so a long branch gets blank queries for its prompt.
    earlier = key.shape[2] - query.shape[2]
    long = 2 * earlier if AMX and value.dtype == torch.bfloat16 else 2 * max(earlier, SQUARE_TOKENS)
    if mask is None and earlier and query.shape[2] > long:
        return masked_attention(pad(query, (0, 0, earlier, 0)), key, value, None, scale)[:, :, earlier:]
    return masked_attention(query, key, value, mask, scale)


def tower_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """What transformers' `sdpa` computes."""
    sees_all = attention_mask is None and not options.get("is_causal", getattr(module, "is_causal", True))
    if sees_all and _matmuls_are_faster(query, key, value):
        return by_matmuls(query, key, value, None, options["scaling"]).transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _matmuls_are_faster(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The fused kernel gains from bfloat16 only with AMX, and only forward."""
    if value.dtype != torch.bfloat16:
        return False
    scores = query.shape[2] * key.shape[2]
    if value.requires_grad:
        return scores <= SCORES // 4  # the scores are kept for the gradient
    return not AMX and scores <= SCORES


def by_matmuls(query_BHQD: Tensor, key_BKCD: Tensor, value_BKCD: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """softmax(scale Q Kᵀ + mask) V, a few key heads at a time. Without a mask, every query sees every key."""
    queries, columns, depth = query_BHQD.shape[2], *key_BKCD.shape[2:]
    keys, values = (each.to(value_BKCD.dtype).reshape(-1, columns, depth) for each in (key_BKCD, value_BKCD))
    grouped = (query_BHQD * scale).to(values.dtype).reshape(len(keys), -1, depth)  # the heads of one key, stacked
    bias = None
    if mask is not None:
        bias = torch.where(mask, 0.0, -torch.inf).to(values).repeat(grouped.shape[1] // queries, 1)
    heads = max(1, SCORES // (grouped.shape[1] * columns))
    outputs = []
    for query, key, value in zip(grouped.split(heads), keys.split(heads), values.split(heads), strict=True):
        scores = query @ key.mT
        outputs.append((scores if bias is None else scores.add_(bias)).softmax(-1) @ value)
    return torch.cat(outputs).view(query_BHQD.shape)
