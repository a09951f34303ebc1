"""Independent passes in parallel threads. A core that has a pass to itself never waits for another."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

MOST_WORKERS = 4
"""Each pass reads all of the weights, and holds activations of its own."""
T = TypeVar("T")
R = TypeVar("R")


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def workers_for(passes: int) -> int:
    """How many of the passes run at a time, with equal shares of torch's threads."""
    # A sharded model's hooks must run in order, and a dispatch mode, such as a FLOP counter, sees only its own thread.
    if is_distributed() or is_in_torch_dispatch_mode():
        return 1
    most = max(1, min(passes, MOST_WORKERS))
    return max(count for count in range(1, most + 1) if torch.get_num_threads() % count == 0)


def in_parallel(compute: Callable[[T], Tensor], items: Sequence[T], trained: Sequence[Tensor] = ()) -> list[Tensor]:
    """`compute` of each item. Only the `trained` weights get gradients, and the backward passes run in parallel too."""
    if trained and torch.is_grad_enabled():
        return list(_Passes.apply(compute, items, *trained))
    return _map(compute, items, gradients=False)


class _Passes(torch.autograd.Function):
    """Each pass has a graph of its own. Their gradients are added in order, so that a run can be repeated."""

    @staticmethod
    def forward(context: Any, compute: Callable[[T], Tensor], items: Sequence[T], *trained: Tensor) -> Any:
        context.outputs, context.trained = _map(compute, items, gradients=True), trained
        return tuple(output.detach() for output in context.outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        def of_one(pair: tuple[Tensor, Tensor]) -> Sequence[Tensor | None]:
            return torch.autograd.grad(pair[0], context.trained, pair[1], allow_unused=True)

        by_pass = _map(of_one, list(zip(context.outputs, gradients, strict=True)), gradients=False)
        by_weight = ([each for each in shares if each is not None] for shares in zip(*by_pass, strict=True))
        return None, None, *(functools.reduce(torch.add, shares) if shares else None for shares in by_weight)


def _map(compute: Callable[[T], R], items: Sequence[T], *, gradients: bool) -> list[R]:
    threads, workers = torch.get_num_threads(), workers_for(len(items))
    dtype, autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def one(item: T) -> R:
        # All threads share autocast's cache, which would join their graphs.
        with torch.set_grad_enabled(gradients), torch.autocast("cpu", dtype, autocast, cache_enabled=False):
            return compute(item)

    if workers == 1:
        return list(map(one, items))
    futures = [_pool(workers, threads // workers).submit(one, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        wait([future for future in futures if not future.cancel()])
        torch.set_num_threads(threads)  # a worker's setting has become the default of later threads


@functools.cache
def _pool(workers: int, share: int) -> ThreadPoolExecutor:
    """A pool is kept, because oneDNN caches its matmul plans in each thread."""

    def take_share() -> None:
        torch.get_num_threads()  # a thread's first use of torch would overwrite the setting
        torch.set_num_threads(share)

    return ThreadPoolExecutor(workers, initializer=take_share)
