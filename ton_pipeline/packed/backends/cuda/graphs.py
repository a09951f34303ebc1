"""CUDA graphs. A decoding step is over a thousand small kernels, which Python launches more slowly than a GPU runs."""

import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

Step = Callable[..., Tensor]

TOLERANCE = 0.05
"""How far a replay's result may lie from the plain step's, as a share of its norm."""


class Replay:
    """Runs a step as a recording of its kernels. It holds the last recording, whose memory the next one takes over.

    Once a recording has failed, or has given another result than the step itself, every step runs plainly.
    """

    def __init__(self) -> None:
        self.works = True
        self.replays = 0
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._key: Hashable = None
        self._checked = False

    def __call__(self, step: Step, key: Hashable, inputs: Sequence[Tensor], states: Sequence[Tensor] = ()) -> Tensor:
        """Calls with an equal `key` must have inputs of one shape, and touch the same memory besides.

        The first of them is recorded, and the second checks the recording. `states` are the tensors that a step
        changes again if it is repeated. The next call overwrites the result of a replay.
        """
        if not self.works:
            return step(*inputs)
        if key != self._key:
            self._key, self._checked = key, False
            return self._run_and_record(step, inputs)
        if not self._checked:
            self._checked = True
            return self._run_and_check(step, inputs, states)
        return self._replay(inputs)

    def _run_and_record(self, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        """The plain run also sets up the libraries for these shapes, which they cannot do during a recording."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = step(*inputs)
            try:
                self._record(step, inputs)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._give_up(f"cannot be recorded here ({str(error).splitlines()[0]})")
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _record(self, step: Step, inputs: Sequence[Tensor]) -> None:
        graph, self._inputs = torch.cuda.CUDAGraph(), [each.clone() for each in inputs]
        # NCCL's watchdog thread goes on using CUDA meanwhile.
        graph.capture_begin(self._graph.pool() if self._graph else None, capture_error_mode="thread_local")
        try:
            self._output = step(*self._inputs)
        finally:
            graph.capture_end()
        self._graph = graph

    def _run_and_check(self, step: Step, inputs: Sequence[Tensor], states: Sequence[Tensor]) -> Tensor:
        before = [state.clone() for state in states]
        replayed = self._replay(inputs).float()
        for state, saved in zip(states, before, strict=True):
            state.copy_(saved)
        output = step(*inputs)
        if not (replayed - output).norm() <= TOLERANCE * output.float().norm():
            self._give_up("gives other results than a plain step here")
        return output

    def _replay(self, inputs: Sequence[Tensor]) -> Tensor:
        assert self._graph
        for recorded, given in zip(self._inputs, inputs, strict=True):
            recorded.copy_(given)
        self._graph.replay()
        self.replays += 1
        return self._output

    def _give_up(self, reason: str) -> None:
        self.works, self._graph = False, None
        warnings.warn(f"A CUDA graph {reason}, so decoding takes a slower way.", stacklevel=1)
