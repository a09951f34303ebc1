"""Keys and values for decoding, in rows that can fork and end. A linear-attention layer has a state in their place."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from ton_pipeline.packed.attention import Sight
from ton_pipeline.packed.linear_attention import Updates, delta_rule
from ton_pipeline.packed.packing import Pack

FIRST_COLUMNS = 64
FEWEST_ROWS = 64
"""Of a step with fixed shapes. Fewer would be no faster on a GPU."""


class Prefill:
    """The layout of a packed prefill, which keeps what decoding needs of each prompt."""

    def __init__(self, pack: Pack) -> None:
        self._tree = pack.layout
        self.places_RP = pad_sequence(pack.paths, batch_first=True, padding_value=-1).to(pack.ids_T.device)
        self._ends = [int(path[-1]) for path in pack.paths]
        self.keys_and_values: dict[int, tuple[Tensor, Tensor]] = {}
        self.windows: set[int | None] = set()
        self.states: dict[tuple[int, str], Tensor] = {}

    def attend(self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, sight: Sight) -> Tensor:
        self.keys_and_values[layer] = key_1KTD[0], value_1KTD[0]
        self.windows.add(sight.window)
        return self._tree.attend(layer, query_1HTD, key_1KTD, value_1KTD, sight)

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
        self._states = {
            name: torch.cat([own, own.new_zeros(rows - prompts, *own.shape[1:])])
            for name, own in prefill.states.items()
        }

    @property
    def rows(self) -> int:
        """The tokens that a step takes."""
        return len(self._visible_RC)

    def _allocate(self, like: Tensor, columns: int) -> None:
        self._stores, self._of_layer = list[Tensor](), dict[int, Tensor]()
        for (heads, depth), layers in self._layers.items():
            self._stores.append(like.new_empty(len(layers), 2, self._most_rows, heads, columns, depth))
            self._of_layer.update(zip(layers, self._stores[-1], strict=True))

    def advance(self, parents: Sequence[int], rejected: Sequence[int], width: int) -> None:
        """Makes row r a continuation of row `parents[r]`, less its last `rejected[r]` tokens, with room for `width`."""
        live, used, before = len(self._visible_RC), self._visible_RC.shape[1] - min(rejected), self._stores
        if used + width > before[0].shape[4]:
            self._allocate(before[0], used + max(used - self._prompt_columns, width))
            for new, old in zip(self._stores, before, strict=True):
                new[:, :, :live, :, :used] = old[:, :, :live, :, :used]
        # A row that is read here is never one that is written: see `arrange`.
        moved = {row: parent for row, parent in enumerate(parents) if row != parent}
        for store in self._stores:
            for row, parent in moved.items():
                store[:, :, row, :, :used] = store[:, :, parent, :, :used]
        if moved and self._states:
            rows_M, parents_M = torch.tensor([list(moved), list(moved.values())], device=self._visible_RC.device)
            for states in self._states.values():
                states[rows_M] = states[parents_M]
        visible_RC = self._visible_RC[list(parents), :used]
        if max(rejected) > min(rejected):
            visible_RC &= torch.arange(used) < self._visible_RC.shape[1] - torch.tensor(rejected)[:, None]
        self._visible_RC = visible_RC = torch.cat([visible_RC, visible_RC.new_ones(len(parents), width)], dim=1)
        for window in self._windows:
            seen_RC = visible_RC & (visible_RC.flip(1).cumsum(1).flip(1) <= window) if window else visible_RC
            self._mask(window, torch.where(seen_RC, 0.0, -torch.inf).to(self._stores[0].dtype))

    def _mask(self, window: int | None, bias_RC: Tensor) -> None:
        self._biases[window] = bias_RC

    def contents(self) -> tuple[Tensor, Tensor]:
        """The store and each row's visible columns, for a step that attends by itself. All layers must be alike."""
        (store,) = self._stores
        return store, self._visible_RC

    def _write(self, layer: int, key_RKD: Tensor, value_RKD: Tensor) -> Tensor:
        """Returns the layer's keys and values, with these as the newest."""
        states_2RKCD = self._of_layer[layer][:, : self.rows, :, : self._visible_RC.shape[1]]
        states_2RKCD[0, :, :, -1], states_2RKCD[1, :, :, -1] = key_RKD, value_RKD
        return states_2RKCD

    def attend(self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, sight: Sight) -> Tensor:
        keys_RKCD, values_RKCD = self._write(layer, key_1KTD[0].transpose(0, 1), value_1KTD[0].transpose(0, 1))
        # The query heads that share a key head become its queries, so no key is copied.
        _, heads, rows, depth = query_1HTD.shape
        query_RKGD = query_1HTD[0].transpose(0, 1).reshape(rows, key_1KTD.shape[1], -1, depth).to(keys_RKCD.dtype)
        bias = self._biases[sight.window][: self.rows, None, None]
        output = scaled_dot_product_attention(query_RKGD, keys_RKCD, values_RKCD, bias, scale=sight.scale)
        return output.reshape(1, rows, heads, depth)

    def recent(self, layer: int, inputs_TC: Tensor, count: int) -> Sequence[Tensor]:
        inputs_RWC = self._states[layer, "inputs"][: self.rows]
        return inputs_RWC.copy_(torch.cat([inputs_RWC[:, 1:], inputs_TC[:, None]], dim=1)).unbind(1)

    def recur(self, layer: int, updates: Updates) -> Tensor:
        states = self._states[layer, "state"][: self.rows]
        read, last = delta_rule([each[:, None] for each in updates], states)
        states.copy_(last)
        return read[:, 0]


class FixedKvCache(KvCache):
    """Its steps have the same shapes and addresses for as long as `key` stays, so that a GPU can replay them.

    A step reads every column under a mask, and takes some rows that are not alive, whose results are dropped.
    """

    @property
    def rows(self) -> int:
        return min(self._most_rows, max(FEWEST_ROWS, 1 << (len(self._visible_RC) - 1).bit_length()))

    @property
    def key(self) -> Hashable:
        return self._allocation, self.rows

    def _allocate(self, like: Tensor, columns: int) -> None:
        columns += -columns % 16  # CUDA's kernel would copy a mask of another width
        super()._allocate(like, columns)
        for store in self._stores:
            store.zero_()  # a mask would not hide a NaN
        self._allocation, self._newest = object(), like.new_zeros(1, dtype=torch.long)
        self._biases = {window: like.new_zeros(self._most_rows, columns) for window in self._windows}

    def _mask(self, window: int | None, bias_RC: Tensor) -> None:
        (live, used), kept_RC = bias_RC.shape, self._biases[window]
        kept_RC[:live, :used], kept_RC[:live, used:] = bias_RC, -torch.inf
        self._newest.fill_(used - 1)

    def _write(self, layer: int, key_RKD: Tensor, value_RKD: Tensor) -> Tensor:
        states_2RKCD = self._of_layer[layer][:, : self.rows]
        for states_RKCD, new_RKD in zip(states_2RKCD, (key_RKD, value_RKD), strict=True):
            states_RKCD.index_copy_(2, self._newest, new_RKD[:, :, None].to(states_RKCD.dtype))
        return states_2RKCD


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
