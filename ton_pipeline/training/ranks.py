"""Distributed training: this process's rank, and gathering values and tensors from all ranks."""

import functools
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

T = TypeVar("T")
PATIENCE = timedelta(hours=4)
"""One rank may generate or save while the others wait."""


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=_on_the_host())
    return values


@functools.cache
def _on_the_host() -> Any:
    """Waiting in NCCL would keep the GPUs busy that vLLM is working on."""
    return dist.new_group(backend="gloo", timeout=PATIENCE)


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that FSDP may have sharded. Every rank must ask for it."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def for_saving(tensor: Tensor) -> Tensor | None:
    """`whole`, in the first rank's main memory."""
    gathered = whole(tensor)
    return gathered.cpu() if own() == 0 else None


def placed_like(tensor: Tensor, weight: Tensor) -> Tensor:
    if isinstance(weight, DTensor) and tensor.shape == weight.shape:
        return distribute_tensor(tensor.to(weight.device), weight.device_mesh, weight.placements, src_data_rank=None)
    return tensor
