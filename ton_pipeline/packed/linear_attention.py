"""Qwen3.5's linear attention, the gated delta rule, on packed rows.

Such a layer has no keys to mask. Each token updates a state, S ← e^g S + β k (v - e^g Sᵀ k)ᵀ, and reads Sᵀ q from it.
So a tree is cut at its forks, and each piece starts from a copy of the state that its parent ended with.
Shapes: T tokens, R rows, C channels, H heads, and a state is [H, key depth, value depth].
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus
from torch.nn.utils.rnn import pad_sequence

from ton_pipeline.packed.forwards import original_forward, set_forward


class Updates(NamedTuple):
    """The inputs of the delta rule. Each has a row for each token."""

    query: Tensor
    key: Tensor
    value: Tensor
    g: Tensor
    beta: Tensor


class Recurrence(Protocol):
    """What a linear-attention layer needs of a layout."""

    def recent(self, layer: int, inputs_TC: Tensor, count: int) -> Sequence[Tensor]:
        """The last `count` inputs on each token's path, ending with its own. Before the first there are zeros."""

    def recur(self, layer: int, updates: Updates) -> Tensor:
        """What each token reads from its state."""


def follow_layouts(decoder: nn.Module) -> None:
    """Makes the linear-attention layers take a layout. One that is called without it works as before."""
    for name, layer in decoder.named_modules():
        if name.endswith(".linear_attn"):
            set_forward(layer, _forward)


def _forward(layer: Any, hidden_states: Tensor, *args: Any, layout: Recurrence | None = None, **options: Any) -> Tensor:
    if layout is None:
        return original_forward(layer, hidden_states, *args, **options)
    hidden_TD, taps_WC = hidden_states[0], layer.conv1d.weight[:, 0].T
    recent = layout.recent(layer.layer_idx, layer.in_proj_qkv(hidden_TD), len(taps_WC))
    mixed_TC = taps_WC.new_zeros(1).float()  # the short convolution, along each token's path
    for inputs_TC, tap_C in zip(recent, taps_WC, strict=True):
        mixed_TC = mixed_TC.addcmul(inputs_TC, tap_C)
    query, key, value = silu(mixed_TC.to(recent[0].dtype)).split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    updates = Updates(
        query.unflatten(-1, (-1, layer.head_k_dim)),
        key.unflatten(-1, (-1, layer.head_k_dim)),
        value.unflatten(-1, (-1, layer.head_v_dim)),
        -layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden_TD).float() + layer.dt_bias),
        layer.in_proj_b(hidden_TD).sigmoid(),
    )
    read, gate = layout.recur(layer.layer_idx, updates), layer.in_proj_z(hidden_TD)
    gated = layer.norm(read.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    output: Tensor = layer.out_proj(gated.view(1, len(hidden_TD), -1))
    return output


def delta_rule(updates: Sequence[Tensor], states: Tensor | None) -> tuple[Tensor, Tensor]:
    """For a batch of sequences: what their tokens read, and their last states. It takes `fla` if installed."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    query, key, value, g, beta = updates
    rule = qwen.torch_recurrent_gated_delta_rule if query.shape[1] == 1 else qwen.torch_chunk_gated_delta_rule
    options = {"initial_state": states, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    read, last = rule(query, key, value, g=g, beta=beta, **options)
    return read, last


class Pieces:
    """A tree's stretches between forks. Those with equally many pieces before them run as one batch."""

    def __init__(self, parents: Sequence[int], ends: set[int], device: torch.device) -> None:
        """`parents` has the token before each token, or -1. A piece also stops at each of `ends`."""
        forks = {parent for token, parent in enumerate(parents) if parent != token - 1}
        self._parent_T = torch.tensor([*parents, -1], device=device)
        depth, levels = {-1: -1}, list[list[range]]()
        for before, last in pairwise(sorted({-1, *forks, *ends})):
            depth[last] = depth[parents[before + 1]] + 1
            if depth[last] == len(levels):
                levels.append([])
            levels[depth[last]].append(range(before + 1, last + 1))
        self._levels, self.number = [], {-1: 0}
        """Of the piece that ends at a token, among the states that `recur` returns."""
        places, above = list[Tensor](), {-1: 0}
        for level in levels:
            tokens = [torch.tensor(piece) for piece in level]
            places.append(pad_sequence(tokens, batch_first=True, padding_value=-1))
            sources = torch.tensor([above[parents[piece[0]]] for piece in level])
            self._levels.append((places[-1].to(device), sources.to(device)))
            above = {piece[-1]: index for index, piece in enumerate(level)}
            self.number |= {last: len(self.number) - 1 + index for last, index in above.items()}
        self._order_T = torch.cat([each.flatten() for each in places]).argsort()[-len(parents) :].to(device)

    def recent(self, inputs_TC: Tensor, count: int) -> list[Tensor]:
        padded_TC, places_T, earlier = pad(inputs_TC, (0, 0, 0, 1)), self._parent_T[:-1], list[Tensor]()
        for _ in range(count - 1):
            earlier.insert(0, padded_TC[places_T])
            places_T = self._parent_T[places_T]
        return [*earlier, inputs_TC]

    def recur(self, updates: Updates) -> tuple[Tensor, list[Tensor]]:
        """What each token reads, and each level's last states. Padding has g = β = 0, which changes no state."""
        padded = [torch.cat([each, torch.zeros_like(each[:1])]) for each in updates]
        reads, states = list[Tensor](), list[Tensor]()
        for places_BL, sources_B in self._levels:
            read, last = delta_rule([each[places_BL] for each in padded], states[-1][sources_B] if states else None)
            reads.append(read.flatten(0, 1))
            states.append(last)
        return torch.cat(reads)[self._order_T], states
