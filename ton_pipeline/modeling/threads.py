"""Independent passes side by side on a CPU. A core that has a pass to itself never waits for another."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

MOST_AT_ONCE = 4
"""Each pass holds activations of its own."""
T = TypeVar("T")


def among_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def side_by_side(compute: Callable[[T], Tensor], items: Sequence[T]) -> list[Tensor]:
    """Without gradients. The passes divide torch's threads among them, and keep the caller's autocast."""
    threads = torch.get_num_threads()
    workers = max(n for n in range(1, MOST_AT_ONCE + 1) if n == 1 or (threads % n == 0 and n <= len(items)))
    autocast = {"dtype": torch.get_autocast_dtype("cpu"), "enabled": torch.is_autocast_enabled("cpu")}
    if workers == 1 or among_ranks():  # a sharded model's hooks must run in order
        with torch.no_grad():
            return [compute(item) for item in items]

    def take_share() -> None:
        torch.get_num_threads()  # a thread's first use of torch would overwrite the setting
        torch.set_num_threads(threads // workers)

    def one(item: T) -> Tensor:
        with torch.no_grad(), torch.autocast("cpu", **autocast):  # type: ignore[arg-type]
            return compute(item)

    try:
        with ThreadPoolExecutor(workers, initializer=take_share) as pool:
            return list(pool.map(one, items))
    finally:
        torch.set_num_threads(threads)  # it is also the default of later threads
