"""Keys and values for decoding, in rows that can fork and end. A linear-attention layer has a state in their place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from ton_pipeline.packed.attention import AttentionSpec
from ton_pipeline.packed.linear_attention import Updates, delta_rule
from ton_pipeline.packed.packing import Pack

FIRST_COLUMNS = 64
"""The room for completion tokens that a cache starts with. It doubles whenever it is full."""


@dataclass(frozen=True)
class CacheSize:
    """What decoding keeps for a model, in all its layers together."""

    keys: int
    """The width of a token's keys."""
    states: int
    """The numbers in a sequence's linear-attention states."""

    @classmethod
    def of(cls, decoder: Any) -> Self:
        attending = [layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn")]
        recurrent = [layer.linear_attn for layer in decoder.layers if hasattr(layer, "linear_attn")]
        keys = sum(each.o_proj.in_features // each.num_key_value_groups for each in attending)
        states = sum(each.value_dim * each.head_k_dim + each.conv_dim * each.conv_kernel_size for each in recurrent)
        return cls(keys, states)

    def row(self, tokens: int, width: int) -> int:
        """The bytes of one sequence, with `width` bytes in each number of a key or a value."""
        return 2 * self.keys * tokens * width + 4 * self.states


class Prefill:
    """The layout of a packed prefill, which keeps what decoding needs of each prompt."""

    def __init__(self, pack: Pack) -> None:
        self._tree = pack.layout
        self.places_RP = pad_sequence(pack.paths, batch_first=True, padding_value=-1).to(pack.ids_T.device)
        self._ends = [int(path[-1]) for path in pack.paths]
        self.keys_and_values: dict[int, tuple[Tensor, Tensor]] = {}
        self.windows: set[int | None] = set()
        self.states: dict[tuple[int, str], Tensor] = {}

    def attend(
        self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, spec: AttentionSpec
    ) -> Tensor:
        self.keys_and_values[layer] = key_1KTD[0], value_1KTD[0]
        self.windows.add(spec.window)
        return self._tree.attend(layer, query_1HTD, key_1KTD, value_1KTD, spec)

    def recent(self, layer: int, inputs_TC: Tensor, count: int) -> Sequence[Tensor]:
        recent = self._tree.recent(layer, inputs_TC, count)
        self.states[layer, "inputs"] = torch.stack([each[self._ends] for each in recent], dim=1)
        return recent

    def recur(self, layer: int, updates: Updates) -> Tensor:
        read, states = self._tree.pieces.recur(updates)
        self.states[layer, "state"] = torch.cat(states)[[self._tree.pieces.number[end] for end in self._ends]]
        return read


class KvCache:
    """The layout of one decoding step: token r of the packed row continues row r.

    Layers with equal heads share a store [layers, 2, rows, key heads, columns, depth]. Only live rows and written
    columns are ever read.
    """

    def __init__(self, prefill: Prefill, rows: int) -> None:
        (prompts, width), places_RP = prefill.places_RP.shape, prefill.places_RP.clamp(min=0)
        self._visible_RC, self._prompt_columns, self._most_rows = prefill.places_RP >= 0, width, rows
        self._windows, self._biases = prefill.windows, dict[int | None, Tensor]()
        shapes = {layer: values.shape[::2] for layer, (_, values) in prefill.keys_and_values.items()}
        self._layers = {shape: [layer for layer in shapes if shapes[layer] == shape] for shape in shapes.values()}
        self._allocate(next(iter(prefill.keys_and_values.values()))[1], width + FIRST_COLUMNS)
        for layer, both in prefill.keys_and_values.items():
            for side, states_KTD in enumerate(both):
                self._of_layer[layer][side, :prompts, :, :width] = states_KTD[:, places_RP].transpose(0, 1)
        self._states = {name: _with_rows(own, rows) for name, own in prefill.states.items()}

    @property
    def rows(self) -> int:
        """How many rows a step computes."""
        return len(self._visible_RC)

    def _allocate(self, like: Tensor, columns: int) -> None:
        self._stores, self._of_layer = list[Tensor](), dict[int, Tensor]()
        for (heads, depth), layers in self._layers.items():
            self._stores.append(like.new_empty(len(layers), 2, self._most_rows, heads, columns, depth))
            self._of_layer.update(zip(layers, self._stores[-1], strict=True))

    def advance(self, parents: Sequence[int]) -> None:
        """Makes row r a continuation of row `parents[r]`, with room for one more token."""
        used = self._visible_RC.shape[1]
        self._make_room(len(parents))
        # A row that is read here is never one that is written: see `arrange`.
        moved = {row: parent for row, parent in enumerate(parents) if row != parent}
        for store in self._stores:
            for row, parent in moved.items():
                store[:, :, row, :, :used] = store[:, :, parent, :, :used]
        if moved and self._states:
            rows_M, parents_M = torch.tensor([list(moved), list(moved.values())], device=self._visible_RC.device)
            for states in self._states.values():
                states[rows_M] = states[parents_M]
        inherited_RC = self._visible_RC[list(parents)]
        self._visible_RC = visible_RC = torch.cat([inherited_RC, inherited_RC.new_ones(len(parents), 1)], dim=1)
        for window in self._windows:
            seen_RC = visible_RC & (visible_RC.flip(1).cumsum(1).flip(1) <= window) if window else visible_RC
            self._mask(window, torch.where(seen_RC, 0.0, -torch.inf).to(self._stores[0].dtype))

    def _make_room(self, rows: int) -> None:
        """For that many rows, and one more column."""
        (live, used), before = self._visible_RC.shape, self._stores
        columns = before[0].shape[4]
        if used < columns and rows <= self._most_rows:
            return
        if rows > self._most_rows:
            self._most_rows = rows + rows // 4
            self._states = {name: _with_rows(own, self._most_rows) for name, own in self._states.items()}
        self._allocate(before[0], columns if used < columns else 2 * used - self._prompt_columns)
        for new, old in zip(self._stores, before, strict=True):
            new[:, :, :live, :, :used] = old[:, :, :live, :, :used]

    def _mask(self, window: int | None, bias_RC: Tensor) -> None:
        self._biases[window] = bias_RC

    def _write(self, layer: int, key_RKD: Tensor, value_RKD: Tensor) -> Tensor:
        """Returns the layer's keys and values, with these as the newest."""
        states_2RKCD = self._of_layer[layer][:, : self.rows, :, : self._visible_RC.shape[1]]
        states_2RKCD[0, :, :, -1], states_2RKCD[1, :, :, -1] = key_RKD, value_RKD
        return states_2RKCD

    def attend(
        self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, spec: AttentionSpec
    ) -> Tensor:
        keys_RKCD, values_RKCD = self._write(layer, key_1KTD[0].transpose(0, 1), value_1KTD[0].transpose(0, 1))
        # The query heads that share a key head become its queries, so no key is copied.
        _, heads, rows, depth = query_1HTD.shape
        query_RKGD = query_1HTD[0].transpose(0, 1).reshape(rows, key_1KTD.shape[1], -1, depth).to(keys_RKCD.dtype)
        bias = self._biases[spec.window][: self.rows, None, None]
        output = scaled_dot_product_attention(query_RKGD, keys_RKCD, values_RKCD, bias, scale=spec.scale)
        return output.reshape(1, rows, heads, depth)

    def recent(self, layer: int, inputs_TC: Tensor, count: int) -> Sequence[Tensor]:
        inputs_RWC = self._states[layer, "inputs"][: self.rows]
        return inputs_RWC.copy_(torch.cat([inputs_RWC[:, 1:], inputs_TC[:, None]], dim=1)).unbind(1)

    def recur(self, layer: int, updates: Updates) -> Tensor:
        states = self._states[layer, "state"][: self.rows]
        read, last = delta_rule([each[:, None] for each in updates], states)
        states.copy_(last)
        return read[:, 0]


def _with_rows(states: Tensor, rows: int) -> Tensor:
    return torch.cat([states, states.new_zeros(rows - len(states), *states.shape[1:])])


def arrange(parents: Sequence[int]) -> list[int]:
    """Orders the new rows so that few must be copied: a parent that is still in range keeps its place for one child."""
    places: list[int | None] = [None] * len(parents)
    others = []
    for child, parent in enumerate(parents):
        if parent < len(places) and places[parent] is None:
            places[parent] = child
        else:
            others.append(child)
    return [others.pop() if child is None else child for child in places]
