"""Attention over many sequences of unequal length, in one call of FlashAttention as torch ships it.

Sequence n has the queries from `query_ends[n]` to `query_ends[n + 1]`, and its keys likewise. Its queries are its last
tokens, so a causal mask is aligned at the bottom right. Tensors are [tokens, heads, depth].
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters


@dataclass(frozen=True)
class Lengths:
    query_ends: Tensor
    key_ends: Tensor
    most_queries: int
    most_keys: int
    causal: bool = True

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> Self:
        query_ends, key_ends = (
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device) for counts in (queries, keys)
        )
        return cls(query_ends, key_ends, max(queries), max(keys))


Kernel = Callable[[Tensor, Tensor, Tensor, Lengths, float], Tensor]


def flash(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float) -> Tensor:
    options: dict[str, Any] = {"enable_gqa": True} if _GROUPS_HEADS else {}
    if not _GROUPS_HEADS:  # an older torch needs a key head for each query head
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    bounds = lengths.query_ends, lengths.key_ends, lengths.most_queries, lengths.most_keys
    output = varlen_attn(
        query, key, value, *bounds, scale=scale, window_size=(-1, 0 if lengths.causal else -1), **options
    )
    assert isinstance(output, Tensor)
    return output


def one_by_one(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float) -> Tensor:
    """What `flash` computes, on any device: softmax(scale Q Kᵀ + mask) V for each sequence."""
    outputs = []
    for queries, keys in zip(pairwise(lengths.query_ends.tolist()), pairwise(lengths.key_ends.tolist()), strict=True):
        parts = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
        rows, columns = len(parts[0]), len(parts[1])
        mask = torch.ones(rows, columns, dtype=torch.bool, device=query.device)
        mask = mask.tril(columns - rows) if lengths.causal else mask
        own, seen, values = (part.transpose(0, 1)[None] for part in parts)
        output = scaled_dot_product_attention(own, seen, values, mask, scale=scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


@functools.cache
def kernel_for(device: torch.device, dtype: torch.dtype, depth: int) -> Kernel | None:
    """`flash` where it runs: in half precision, on Ampere and later. It is tried once, on a few random tokens."""
    suits = device.type == "cuda" and dtype in (torch.bfloat16, torch.float16) and depth % 8 == 0 and depth <= 256
    if not suits or torch.cuda.get_device_capability(device)[0] < 8:
        return None
    if fault := fault_of(flash, device, dtype, depth):
        warnings.warn(f"FlashAttention {fault}, so attention takes a slower way.", stacklevel=1)
        return None
    return flash


def fault_of(kernel: Kernel, device: torch.device, dtype: torch.dtype, depth: int) -> str | None:
    """A wrong mask or gradient would train a wrong model with no error, so the kernel is not taken on trust.

    A tree's attention is causal and a vision tower's is not, and torch may give each to another library.
    """
    tree, tower = Lengths.of([9, 3], [9, 11], device), replace(Lengths.of([9, 3], [9, 3], device), causal=False)
    for lengths, keys in (tree, (20, 2, depth)), (tower, (12, 4, depth)):
        generator, shapes = torch.Generator().manual_seed(0), [(12, 4, depth), keys, keys, (12, 4, depth)]
        *inputs, gradient = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
        try:
            found, right = (_with_gradients(each, inputs, lengths, gradient) for each in (kernel, one_by_one))
        except RuntimeError as error:
            return f"fails here ({error})"
        if not all((ours - theirs).norm() < 0.05 * theirs.norm() for ours, theirs in zip(found, right, strict=True)):
            return "gives other results than plain attention here"
    return None


def _with_gradients(kernel: Kernel, inputs: list[Tensor], lengths: Lengths, gradient: Tensor) -> list[Tensor]:
    """The output, and the gradient of each input. The hooks keep this out of a checkpointed layer that it runs in."""
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
        query, key, value = (each.detach().requires_grad_() for each in inputs)
        output = kernel(query, key, value, lengths, query.shape[-1] ** -0.5)
        return [output.detach(), *torch.autograd.grad(output, (query, key, value), gradient)]
