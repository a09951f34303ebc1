"""Keys and values for decoding, in rows that can fork and end."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from ton_pipeline.modeling.packing import Pack

FIRST_COLUMNS = 64


class Prefill:
    """The layout of a packed prefill, which leaves each prompt's keys and values in a row of the cache."""

    def __init__(self, pack: Pack, layers: int, rows: int) -> None:
        self._pack, self._layers, self._rows = pack, layers, rows
        places_RP = pad_sequence(pack.paths, batch_first=True, padding_value=-1).to(pack.ids_T.device)
        self._places_RP, self._visible_RP = places_RP.clamp(min=0), places_RP >= 0
        self.cache: KvCache

    def attend(self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, scale: float) -> Tensor:
        prompts, width = self._places_RP.shape
        if layer == 0:
            _, heads, _, depth = value_1KTD.shape
            store = value_1KTD.new_empty(self._layers, 2, self._rows, heads, width + FIRST_COLUMNS, depth)
            self.cache = KvCache(store, self._visible_RP)
        for side, states in enumerate((key_1KTD, value_1KTD)):
            self.cache.store[layer, side, :prompts, :, :width] = states[0][:, self._places_RP].transpose(0, 1)
        return self._pack.layout.attend(layer, query_1HTD, key_1KTD, value_1KTD, scale)


class KvCache:
    """The layout of one decoding step: token r of the packed row continues row r.

    `store` is [layers, 2, rows, key heads, columns, depth]. Only live rows and written columns are ever read.
    """

    def __init__(self, store: Tensor, visible_RC: Tensor) -> None:
        self.store, self._visible_RC = store, visible_RC
        self._prompt_columns = visible_RC.shape[1]

    def advance(self, parents: Sequence[int]) -> None:
        """Makes row r a continuation of row `parents[r]`, with room for one more token."""
        used = self._visible_RC.shape[1]
        if used == self.store.shape[4]:
            shape = list(self.store.shape)
            shape[4] += used - self._prompt_columns
            live, old, self.store = len(self._visible_RC), self.store, self.store.new_empty(shape)
            self.store[:, :, :live, :, :used] = old[:, :, :live, :, :used]
        # A row that is read here is never one that is written: see `arrange`.
        for row, parent in enumerate(parents):
            if row != parent:
                self.store[:, :, row, :, :used] = self.store[:, :, parent, :, :used]
        visible_RC = self._visible_RC[list(parents)]
        self._visible_RC = torch.cat([visible_RC, visible_RC.new_ones(len(parents), 1)], dim=1)
        self._bias = torch.where(self._visible_RC, 0.0, -torch.inf).to(self.store.dtype)[:, None, None]

    def attend(self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, scale: float) -> Tensor:
        rows, used = self._visible_RC.shape
        keys_RKCD, values_RKCD = self.store[layer, :, :rows, :, :used]
        keys_RKCD[:, :, -1] = key_1KTD[0].transpose(0, 1)
        values_RKCD[:, :, -1] = value_1KTD[0].transpose(0, 1)
        # The query heads that share a key head become its queries, so no key is copied.
        _, heads, _, depth = query_1HTD.shape
        query_RKGD = query_1HTD[0].transpose(0, 1).reshape(rows, key_1KTD.shape[1], -1, depth).to(self.store.dtype)
        output = scaled_dot_product_attention(query_RKGD, keys_RKCD, values_RKCD, self._bias, scale=scale)
        return output.reshape(1, rows, heads, depth)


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
