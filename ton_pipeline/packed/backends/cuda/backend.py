"""Few kernels in a pass, and decoding steps of a fixed shape that are replayed as CUDA graphs."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ton_pipeline.packed.attention import Branch, TreeLayout
from ton_pipeline.packed.backends.cuda import varlen
from ton_pipeline.packed.backends.cuda.attention import VarlenLayout, join_windows
from ton_pipeline.packed.backends.cuda.graphs import Replay
from ton_pipeline.packed.backends.cuda.kv_cache import FixedKvCache
from ton_pipeline.packed.backends.cuda.norms import fuse_norms
from ton_pipeline.packed.backends.plain import Backend, RunModel
from ton_pipeline.packed.family import ModelFamily
from ton_pipeline.packed.kv_cache import KvCache, Prefill


class CudaBackend(Backend):
    fuses_norms = True

    def __init__(self, model: Any, family: ModelFamily, *, frozen_tower: bool) -> None:
        super().__init__(model, family, frozen_tower=frozen_tower)
        join_windows(family.windowed_towers(model.model))
        fuse_norms(model)
        self._on_a_gpu = model.device.type == "cuda"
        records = self._on_a_gpu and not self._rope_follows_length and os.environ.get("TON_CUDA_GRAPHS") != "0"
        self.replay = Replay() if records else None

    def tree_layout(self, branches: Sequence[Branch], is_image_T: Tensor, device: torch.device) -> TreeLayout:
        return VarlenLayout(branches, is_image_T, device, varlen.kernel_for)

    def free_bytes(self) -> float:
        if not self._on_a_gpu:
            return super().free_bytes()
        device = self._model.device
        unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_by_torch

    def kv_cache(self, prefill: Prefill, rows: int) -> KvCache:
        return FixedKvCache(prefill, rows)

    def decode_step(self, run: RunModel, ids_R: Tensor, positions_AR: Tensor, cache: KvCache) -> Tensor:
        assert isinstance(cache, FixedKvCache)
        step = functools.partial(_step, run, cache)
        inputs = [pad(each, (0, cache.rows - len(ids_R))) for each in (ids_R, positions_AR)]
        hidden_RD = self.replay(step, cache.key, inputs, cache.states) if self.replay else step(*inputs)
        return hidden_RD[: len(ids_R)]


class EmulatedCudaBackend(CudaBackend):
    """The same code on any device, for checks. Plain attention stands in for the kernel, and only a GPU has graphs."""

    def tree_layout(self, branches: Sequence[Branch], is_image_T: Tensor, device: torch.device) -> TreeLayout:
        return VarlenLayout(branches, is_image_T, device, lambda *_: varlen.one_by_one)


def _step(run: RunModel, cache: KvCache, ids_R: Tensor, positions_AR: Tensor) -> Tensor:
    return run(ids_R, positions_AR, cache)
