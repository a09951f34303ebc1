"""Keys and values for decoding, in rows that can fork and end."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from ton_pipeline.modeling.packing import Pack

FIRST_COLUMNS = 64
FEWEST_ROWS = 64
"""Of a step with fixed shapes. Fewer would be no faster on a GPU."""


class Prefill:
    """The layout of a packed prefill, which leaves each prompt's keys and values in a row of the cache."""

    def __init__(self, pack: Pack, layers: int, rows: int, *, fixed: bool = False) -> None:
        self._pack, self._layers, self._rows = pack, layers, rows
        self._kind = FixedKvCache if fixed else KvCache
        places_RP = pad_sequence(pack.paths, batch_first=True, padding_value=-1).to(pack.ids_T.device)
        self._places_RP, self._visible_RP = places_RP.clamp(min=0), places_RP >= 0
        self.cache: KvCache

    def attend(self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, scale: float) -> Tensor:
        prompts, width = self._places_RP.shape
        if layer == 0:
            _, heads, _, depth = value_1KTD.shape
            self.cache = self._kind(value_1KTD, (self._layers, 2, self._rows, heads, depth), self._visible_RP)
        for side, states in enumerate((key_1KTD, value_1KTD)):
            self.cache.store[layer, side, :prompts, :, :width] = states[0][:, self._places_RP].transpose(0, 1)
        return self._pack.layout.attend(layer, query_1HTD, key_1KTD, value_1KTD, scale)


class KvCache:
    """The layout of one decoding step: token r of the packed row continues row r.

    `store` is [layers, 2, rows, key heads, columns, depth]. Only live rows and written columns are ever read.
    """

    def __init__(self, like: Tensor, shape: tuple[int, ...], visible_RC: Tensor) -> None:
        """`shape` is the store's, without its columns."""
        self._visible_RC, self._prompt_columns = visible_RC, visible_RC.shape[1]
        self.store = self._allocate(like, shape[:-1], self._prompt_columns + FIRST_COLUMNS, shape[-1])

    @property
    def rows(self) -> int:
        """The tokens that a step takes."""
        return len(self._visible_RC)

    def _allocate(self, like: Tensor, leading: Sequence[int], columns: int, depth: int) -> Tensor:
        return like.new_empty(*leading, columns, depth)

    def advance(self, parents: Sequence[int]) -> None:
        """Makes row r a continuation of row `parents[r]`, with room for one more token."""
        used = self._visible_RC.shape[1]
        if used == self.store.shape[4]:
            live, old = len(self._visible_RC), self.store
            self.store = self._allocate(old, old.shape[:4], 2 * used - self._prompt_columns, old.shape[5])
            self.store[:, :, :live, :, :used] = old[:, :, :live, :, :used]
        # A row that is read here is never one that is written: see `arrange`.
        for row, parent in enumerate(parents):
            if row != parent:
                self.store[:, :, row, :, :used] = self.store[:, :, parent, :, :used]
        visible_RC = self._visible_RC[list(parents)]
        self._visible_RC = torch.cat([visible_RC, visible_RC.new_ones(len(parents), 1)], dim=1)
        self._mask(torch.where(self._visible_RC, 0.0, -torch.inf).to(self.store.dtype))

    def _mask(self, bias_RC: Tensor) -> None:
        self._bias_RC = bias_RC

    def _write(self, layer: int, key_RKD: Tensor, value_RKD: Tensor) -> Tensor:
        """Returns the layer's keys and values, with these as the newest."""
        states_2RKCD = self.store[layer, :, : self.rows, :, : self._bias_RC.shape[1]]
        states_2RKCD[0, :, :, -1], states_2RKCD[1, :, :, -1] = key_RKD, value_RKD
        return states_2RKCD

    def attend(self, layer: int, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, scale: float) -> Tensor:
        keys_RKCD, values_RKCD = self._write(layer, key_1KTD[0].transpose(0, 1), value_1KTD[0].transpose(0, 1))
        # The query heads that share a key head become its queries, so no key is copied.
        _, heads, rows, depth = query_1HTD.shape
        query_RKGD = query_1HTD[0].transpose(0, 1).reshape(rows, key_1KTD.shape[1], -1, depth).to(self.store.dtype)
        bias = self._bias_RC[: self.rows, None, None]
        output = scaled_dot_product_attention(query_RKGD, keys_RKCD, values_RKCD, bias, scale=scale)
        return output.reshape(1, rows, heads, depth)


class FixedKvCache(KvCache):
    """Its steps have the same shapes and addresses for as long as `key` stays, so that a GPU can replay them.

    A step reads every column under a mask, and takes some rows that are not alive, whose results are dropped.
    """

    @property
    def rows(self) -> int:
        return min(self.store.shape[2], max(FEWEST_ROWS, 1 << (len(self._visible_RC) - 1).bit_length()))

    @property
    def key(self) -> Hashable:
        return self._allocation, self.rows

    def _allocate(self, like: Tensor, leading: Sequence[int], columns: int, depth: int) -> Tensor:
        columns += -columns % 16  # CUDA's kernel would copy a mask of another width
        self._allocation, self._newest = object(), like.new_zeros(1, dtype=torch.long)
        self._bias_RC = like.new_zeros(leading[2], columns)
        return like.new_zeros(*leading, columns, depth)  # a mask would not hide a NaN

    def _mask(self, bias_RC: Tensor) -> None:
        live, used = bias_RC.shape
        self._bias_RC[:live, :used], self._bias_RC[:live, used:] = bias_RC, -torch.inf
        self._newest.fill_(used - 1)

    def _write(self, layer: int, key_RKD: Tensor, value_RKD: Tensor) -> Tensor:
        states_2RKCD = self.store[layer, :, : self.rows]
        for states_RKCD, new_RKD in zip(states_2RKCD, (key_RKD, value_RKD), strict=True):
            states_RKCD.index_copy_(2, self._newest, new_RKD[:, :, None].to(self.store.dtype))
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
