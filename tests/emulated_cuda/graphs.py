"""A stand-in for `torch.cuda.CUDAGraph`, which records ATen calls and replays them on the same memory."""

import torch
from torch.utils._pytree import tree_map_only

from tests.emulated_cuda.placement import HOST, INDEXING, aten, place_of, tensors_in, written_by

WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Graph:
    """As on a GPU, a capture changes no tensor, Python's values are frozen in it, and it may not wait for the host."""

    placement = None
    replays = 0

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._calls, self._overwritten = [], []
        self.placement.capturing = self

    def capture_end(self):
        self.placement.capturing = None
        for tensor, before in reversed(self._overwritten):
            tensor.copy_(before)

    def pool(self):
        return (0, 0)

    def reset(self):
        self._calls = []

    def replay(self):
        Graph.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch._C._DisableTorchDispatch():
            for operation, args, kwargs, outputs in self._calls:
                results = tensors_in(operation(*args, **kwargs))
                if not operation._schema.is_mutable:
                    for recorded, new in zip(outputs, results, strict=True):
                        recorded.copy_(new)

    def check(self, operation, args, kwargs, inputs):
        if operation.overloadpacket in INDEXING:
            waits = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        else:
            waits = WAITING & set(operation.tags) and not kwargs.get("output_size")
        on_the_host = [each for each in inputs if place_of(each) == HOST]
        if waits or any(each.ndim or operation.overloadpacket is aten.copy_ for each in on_the_host):
            self.refuse(operation)
        self._overwritten += [(each, each.clone()) for each in written_by(operation, args, kwargs)]

    def note(self, operation, args, kwargs, result):
        if operation.is_view or torch.Tag.inplace_view in operation.tags or operation is aten._unsafe_view.default:
            return
        args, kwargs = tree_map_only(torch.Tensor, _frozen, (args, kwargs))
        self._calls.append((operation, args, kwargs, [each.detach() for each in tensors_in(result)]))

    def refuse(self, what):
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {what}")


def _frozen(tensor):
    """A kernel keeps the address and the shape of a device's tensor, and the value of a number on the host."""
    return tensor.clone() if place_of(tensor) == HOST else tensor.detach()
