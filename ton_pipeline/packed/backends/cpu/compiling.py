"""C code, compiled for the processor at hand. That takes about a second, so nothing is kept on disk."""

import ctypes
import functools
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

COMMAND = ("cc", "-O3", "-march=native", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC")
Argument = Tensor | int | float


class Library:
    def __init__(self, file: Path) -> None:
        self._loaded = ctypes.CDLL(str(file))

    def function(self, name: str) -> Callable[..., None]:
        """It takes a contiguous tensor as its address, and checks neither shape nor type."""
        function = self._loaded[name]

        def call(*arguments: Argument) -> None:
            function(*map(_for_c, arguments))

        return call


@functools.cache
def compiled(source: Path, **macros: int | str) -> Library | None:
    """None, with a warning, where there is no compiler with OpenMP."""
    defined = [f"-D{name}={value}" for name, value in macros.items()]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "library.so")
        try:
            subprocess.run([*COMMAND, *defined, source, "-o", file, "-lm"], check=True, capture_output=True)
            return Library(file)
        except (OSError, subprocess.CalledProcessError):
            warnings.warn(
                "Decoding on a CPU is slower without a C compiler that has OpenMP, such as gcc.", stacklevel=1
            )
            return None


def _for_c(argument: Argument) -> ctypes.c_void_p | ctypes.c_float | int:
    if isinstance(argument, Tensor):
        assert argument.is_contiguous()
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_float(argument) if isinstance(argument, float) else argument
