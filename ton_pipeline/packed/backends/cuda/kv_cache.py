"""A key-value cache whose decoding steps a GPU can replay."""

from collections.abc import Hashable

import torch
from torch import Tensor

from ton_pipeline.packed.kv_cache import KvCache

FEWEST_ROWS = 64
"""Of a step. Fewer would be no faster."""


class FixedKvCache(KvCache):
    """Its steps have the same shapes and addresses for as long as `key` stays the same.

    A step reads every column under a mask, and takes some rows that are not alive, whose results are dropped.
    """

    @property
    def rows(self) -> int:
        power_of_two = 1 << (len(self._visible_RC) - 1).bit_length()
        return min(self._most_rows, max(FEWEST_ROWS, power_of_two))

    @property
    def key(self) -> Hashable:
        return self._allocation, self.rows

    @property
    def states(self) -> list[Tensor]:
        """Those of the linear-attention layers. Unlike keys and values, they change again if a step is repeated."""
        return list(self._states.values())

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
