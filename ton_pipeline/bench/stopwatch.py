"""One side's clock. It waits for its turn before each round, so that the sides alternate and never overlap."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import TrainerCallback

from ton_pipeline.machine import peak_bytes


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def matmul_peak(dtype: torch.dtype, device: torch.device) -> float:
    """The best of a few large matrix products, in operations a second."""
    side = 8192 if device.type == "cuda" else 2048
    matrix, times = torch.randn(side, side, dtype=dtype, device=device), []
    for _ in range(8):
        start = now()
        torch.mm(matrix, matrix)
        times.append(now() - start)
    return 2 * side**3 / min(times)


def operation_counter() -> FlopCounterMode:
    """torch's FLOP counter, with the matmuls that it leaves out: those in place, and oneDNN's."""
    formulas = {
        torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * math.prod(left) * right[1],
        torch.ops.mkldnn._linear_pointwise: lambda rows, weight, *_, **__: 2 * math.prod(rows) * weight[0],
    }
    return FlopCounterMode(display=False, custom_mapping=formulas)


class Stopwatch:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._phases: dict[str, float] = defaultdict(float)
        self._counter: FlopCounterMode | None = None
        self.facts: dict[str, Any] = {}

    def begin(self) -> None:
        self._connection.send("ready")
        if self._connection.recv() == "count":  # counting is slow, so that round's time is not used
            self._counter = operation_counter()
            self._counter.__enter__()
        self._phases.clear()
        self._start = now()

    def end(self) -> None:
        result = {"seconds": now() - self._start, "phases": dict(self._phases), "bytes": peak_bytes(), **self.facts}
        if self._counter:
            self._counter.__exit__(None, None, None)
            result["operations"] = self._counter.get_total_flops()
        self._connection.send(result)

    def watch(self, owner: Any, method: str, phase: str) -> None:
        """Books the method's time to `phase`, less that of watched methods inside it."""
        function: Callable[..., Any] = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start, booked = now(), sum(self._phases.values())
            result = function(*args, **kwargs)
            inner = sum(self._phases.values()) - booked
            self._phases[phase] += now() - start - inner
            return result

        setattr(owner, method, timed)


class Rounds(TrainerCallback):
    def __init__(self, stopwatch: Stopwatch, steps: int) -> None:
        self.stopwatch, self.steps = stopwatch, steps

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.stopwatch.begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self.steps == 0:
            self.stopwatch.end()
            if state.global_step < state.max_steps:
                self.stopwatch.begin()
