"""A CUDA device, emulated on the CPU, so that our code and its libraries take their real `cuda` branches.

It checks placement and control flow. It runs no CUDA kernel: FlashAttention and Triton fail as on a broken driver, and
autocast follows the CPU's rules. `install` patches torch for the rest of the process.
"""

import contextlib
import functools
from types import SimpleNamespace

import torch
from torch.utils._device import _device_constructors

from tests.emulated_cuda.graphs import Graph
from tests.emulated_cuda.placement import DEVICE, HOST, Placement, has_storage, place_of, put

CUDA, MEMORY = torch.device("cuda", 0), 80 * 2**30
LIKE = [f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")]
NEW = [f"new_{name}" for name in ("empty", "zeros", "ones", "full", "tensor")]
AUTOCAST = ["is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"]
Real = torch._C.TensorBase


@contextlib.contextmanager
def install():
    Graph.placement = placement = Placement()
    _patch_tensors()
    for name in {each.__name__ for each in _device_constructors() if getattr(torch, each.__name__, None) is each}:
        setattr(torch, name, _placing(getattr(torch, name)))
    for name in (*LIKE, "normal"):
        setattr(torch, name, _placing(getattr(torch, name)))
    for name in AUTOCAST:
        setattr(torch, name, _for_the_cpu(getattr(torch, name)))
    for name, value in _cuda_api(placement).items():
        setattr(torch.cuda, name, value)
    torch.accelerator.current_stream, torch.accelerator.current_device_index = _Stream, torch.cuda.current_device
    with placement:
        yield placement


def _is_on_device(tensor):
    return has_storage(tensor) and place_of(tensor) == DEVICE


def _is_cuda(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


def _refuse_in_a_capture(what):
    if graph := Graph.placement.capturing:
        graph.refuse(what)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, place):
        _refuse_in_a_capture("a copy between the host and the device")
        context.source = place_of(tensor)
        return put(tensor.clone(), place)

    @staticmethod
    def backward(context, gradient):
        return put(gradient.clone(), context.source), None


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = args[0].device, args[0].dtype
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype or tensor.dtype, "copy": copy, "memory_format": layout or torch.preserve_format}
    if device is None or device.type == "meta" or tensor.is_meta:
        return Real.to(tensor, device=device, **options)
    if _is_cuda(device) != _is_on_device(tensor):
        tensor = _Move.apply(tensor, device.type)
    return Real.to(tensor, **options)


def _numpy(tensor, *, force=False):
    if _is_on_device(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    with torch._C._DisableTorchDispatch():
        return Real.numpy(tensor, force=force)


def _tolist(tensor):
    if _is_on_device(tensor):
        _refuse_in_a_capture("tolist")
    return Real.tolist(tensor)


def _deepcopy(tensor, memo):
    """torch's own works on the storage, and would take the mark off both the copy and the original."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _patch_tensors():
    patches = {
        "__deepcopy__": _deepcopy,
        "device": property(lambda tensor: CUDA if _is_on_device(tensor) else Real.device.__get__(tensor)),
        "is_cuda": property(_is_on_device),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        "to": _to,
        "type_as": _to,
        "cpu": lambda tensor: tensor.to("cpu"),
        "cuda": lambda tensor, *_, **__: tensor.to(CUDA),
        "pin_memory": lambda tensor, *_: tensor,
        "record_stream": _nothing,
        "numpy": _numpy,
        "tolist": _tolist,
    }
    for name, patch in (patches | {name: _placing(getattr(Real, name)) for name in NEW}).items():
        setattr(torch.Tensor, name, patch)


def _placing(factory):
    """The factory with its result on the device that it was asked for, or else beside the tensor that it is like."""
    name = factory.__name__
    from_data = name in ("tensor", "as_tensor", "asarray", "new_tensor")
    follows_a_tensor = name in (*LIKE, *NEW, "tensor", "as_tensor", "asarray", "normal")

    @functools.wraps(factory)
    def make(*args, device=None, pin_memory=False, **kwargs):
        source = args[0] if follows_a_tensor and args and isinstance(args[0], torch.Tensor) else None
        device = source.device if device is None and source is not None else device
        if source is not None and name in ("as_tensor", "asarray"):
            return source.to(device, kwargs.get("dtype") or (args[1] if len(args) > 1 else source.dtype))
        if device is not None and name != "normal":
            kwargs["device"] = "cpu" if _is_cuda(device) else device
        made = factory(*args, **kwargs)
        if made.is_meta:
            return made
        if from_data and _is_cuda(device):
            _refuse_in_a_capture("a copy from the host")
            return put(made.detach().clone(), DEVICE).requires_grad_(made.requires_grad)
        return put(made, DEVICE if _is_cuda(device) else HOST)

    return make


def _for_the_cpu(function):
    def call(device="cuda", *rest):
        return function("cpu" if device == "cuda" else device, *rest)

    return call


def _nothing(*_, **__):
    return None


class _Stream(contextlib.nullcontext):
    """Work is done at once, so nothing waits for a stream or an event."""

    wait_stream = wait_event = record = record_event = synchronize = _nothing

    def __init__(self, *_, **__):
        super().__init__()

    def is_capturing(self):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _capture(graph, pool=None, stream=None, capture_error_mode="global"):
    graph.capture_begin(pool)
    try:
        yield
    finally:
        graph.capture_end()


def _cuda_api(placement):
    card = SimpleNamespace(name="Emulated", major=9, minor=0, total_memory=MEMORY, multi_processor_count=132)
    constants = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": card.name,
        "get_device_capability": (card.major, card.minor),
        "get_device_properties": card,
        "mem_get_info": (MEMORY, MEMORY),
        "graph_pool_handle": (0, 0),
        **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"), 0),
        **dict.fromkeys(("set_device", "empty_cache", "reset_peak_memory_stats", "set_rng_state")),
    }
    api = {name: lambda *_, value=value, **__: value for name, value in constants.items()}
    api |= dict.fromkeys(("Stream", "Event", "stream", "current_stream", "device"), _Stream)
    return api | {
        "CUDAGraph": Graph,
        "graph": _capture,
        "synchronize": lambda *_: _refuse_in_a_capture("synchronize"),
        "is_current_stream_capturing": lambda: placement.capturing is not None,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "random": SimpleNamespace(
            get_rng_state=lambda *_: torch.get_rng_state(),
            get_rng_state_all=lambda: [torch.get_rng_state()],
            set_rng_state=_nothing,
            set_rng_state_all=_nothing,
        ),
    }
