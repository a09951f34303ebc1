"""CUDA graphs. A decoding step is over a thousand small kernels, which Python launches more slowly than a GPU runs."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class Replay:
    """Runs a step as a recording of its kernels. It holds the last recording, whose memory the next one takes over."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._seen: Hashable = None
        self._recorded: Hashable = None

    def __call__(self, step: Callable[..., Tensor], key: Hashable, *inputs: Tensor) -> Tensor:
        """Calls with an equal `key` must have inputs of one shape, and touch the same memory besides.

        The first such call runs plainly, which also sets up the libraries for its shapes. The next call overwrites
        the result of a replay.
        """
        if key != self._recorded:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                if key != self._seen:
                    self._output, self._seen, self._recorded = step(*inputs), key, None
                else:
                    self._record(step, key, inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
        if self._graph and key == self._recorded:
            for recorded, given in zip(self._inputs, inputs, strict=True):
                recorded.copy_(given)
            self._graph.replay()
        return self._output

    def _record(self, step: Callable[..., Tensor], key: Hashable, inputs: tuple[Tensor, ...]) -> None:
        graph, self._inputs = torch.cuda.CUDAGraph(), [each.clone() for each in inputs]
        # NCCL's watchdog thread goes on using CUDA meanwhile.
        graph.capture_begin(self._graph.pool() if self._graph else None, capture_error_mode="thread_local")
        try:
            self._output = step(*self._inputs)
        finally:
            graph.capture_end()
        self._graph, self._recorded = graph, key
