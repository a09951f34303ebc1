"""A model's weights in memory that another process can read, as if from a folder."""

import json
import mmap
import os
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

_TYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64", torch.int32: "I32", torch.bool: "BOOL"}


class SharedWeights:
    """`folder` has a link to a safetensors file that lives in memory alone, and goes when this process ends.

    The file is laid out here and not by the library, so that each step copies a weight once, from its device to its
    place. It does not count against `/dev/shm`, which is small in a container.
    """

    def __init__(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        """Only the names, shapes and types of `weights` are used."""
        names = sorted(weights, key=lambda name: -weights[name].itemsize)  # so that every tensor is aligned
        ends = list(accumulate(weights[name].numel() * weights[name].itemsize for name in names))
        spans = dict(zip(names, zip([0, *ends], ends, strict=False), strict=True))
        index = {
            name: {"dtype": _TYPES[weights[name].dtype], "shape": weights[name].shape, "data_offsets": span}
            for name, span in spans.items()
        }
        header = json.dumps(index).encode()
        header += b" " * (-len(header) % 8)
        self.folder, self._file = folder, _empty_file(folder / "model.safetensors")
        self._file.write(len(header).to_bytes(8, "little") + header)
        self._file.truncate(8 + len(header) + ends[-1])
        data = torch.frombuffer(mmap.mmap(self._file.fileno(), 0), dtype=torch.uint8, offset=8 + len(header))
        self.places = {name: data[slice(*spans[name])].view(w.dtype).view(w.shape) for name, w in weights.items()}
        """What is copied into one of these is what the reader finds."""

    def close(self) -> None:
        self.places.clear()
        self._file.close()


def _empty_file(path: Path) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    if not hasattr(os, "memfd_create"):  # only Linux has files in memory
        return path.open("w+b", buffering=0)
    descriptor = os.memfd_create("weights")
    path.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
    return os.fdopen(descriptor, "r+b", buffering=0)
