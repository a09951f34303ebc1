"""What the fast path does differently on each kind of device. `plain.Backend` is the interface.

Nothing outside `cpu/` depends on that folder, and only this file names it. Without it a CPU runs the plain backend.
"""

from importlib.util import find_spec

import torch

from ton_pipeline.packed.backends.cuda.backend import CudaBackend
from ton_pipeline.packed.backends.plain import Backend


def backend_for(device: torch.device) -> type[Backend]:
    if device.type == "cuda":
        return CudaBackend
    if device.type == "cpu" and _has_cpu_backend():
        from ton_pipeline.packed.backends.cpu.backend import CpuBackend

        return CpuBackend
    return Backend


def _has_cpu_backend() -> bool:
    package = find_spec(f"{__name__}.cpu")
    return package is not None and package.origin is not None  # a folder with only bytecode left has no origin
