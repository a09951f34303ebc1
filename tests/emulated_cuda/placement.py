"""Which tensors are on the emulated device, and the rules by which CUDA refuses to mix them with the host's.

Every tensor is really on the CPU. A mark on its storage says where it is meant to be, so views and parameters share it.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST, DEVICE = "cpu", "cuda"
ANYWHERE = "anywhere"
"""Of a tensor that C++ made from no other tensor. On a real device it would lie beside those that it is made for."""

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_, aten._unsafe_index}
MIXING = {aten.copy_, aten._foreach_copy_, aten.set_, aten.is_set_to, aten._has_compatible_shallow_copy_type}


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # transformers builds some masks under `vmap`
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def place_of(tensor):
    return getattr(_storage(tensor), "place", HOST)


def put(tensor, place):
    _storage(tensor).place = place
    return tensor


def has_storage(tensor):
    return not tensor.is_meta and tensor.layout == torch.strided


def tensors_in(*values):
    """Those with a storage to mark."""
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return [each for each in tensors if has_storage(each)]


def written_by(operation, args, kwargs):
    """The arguments that an operation changes in place."""
    if not operation._schema.is_mutable:
        return []
    formal = operation._schema.arguments
    given = dict(zip((each.name for each in formal), args, strict=False)) | kwargs
    return tensors_in([given.get(each.name) for each in formal if each.alias_info and each.alias_info.is_write])


class Placement(TorchDispatchMode):
    """Sees each ATen call, those of backward passes too. It checks the inputs' places, and marks the outputs."""

    def __init__(self):
        super().__init__()
        self.capturing = None
        """The graph that is being captured."""
        self.operations = 0
        """How many have run on the device."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors_in(args, kwargs)
        places = {place_of(each) for each in inputs}
        if DEVICE not in places:
            result = operation(*args, **kwargs)
            if HOST not in places:
                for each in tensors_in(result):
                    put(each, ANYWHERE)
                if self.capturing:
                    self.capturing.note(operation, args, kwargs, result)
            return result

        self.operations += 1
        if HOST in places:
            _refuse_mixing(operation, args, kwargs, inputs)
        if self.capturing:
            self.capturing.check(operation, args, kwargs, inputs)
        result = operation(*args, **kwargs)
        if self.capturing:
            self.capturing.note(operation, args, kwargs, result)
        kept = [each.untyped_storage() for each in inputs if place_of(each) == HOST]
        for each in tensors_in(result):
            if not any(each.untyped_storage() is storage for storage in kept):
                put(each, DEVICE)
        return result


def _refuse_mixing(operation, args, kwargs, inputs):
    """CUDA takes a number that is on the host, and indices that are. It copies either way."""
    if operation.overloadpacket in MIXING:
        return
    if operation.overloadpacket in INDEXING and place_of(args[0]) != HOST:
        inputs = tensors_in(args[2:])
    strays = [each for each in inputs if each.ndim] + written_by(operation, args, kwargs)
    if shapes := [tuple(each.shape) for each in strays if place_of(each) == HOST]:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operation} found cuda:0 and cpu, where {shapes} lies"
        )
