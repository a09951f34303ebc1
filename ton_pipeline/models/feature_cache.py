"""A frozen vision tower's output for each image, kept on disk and shared by every stage."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from ton_pipeline.runtime.store.files import replacing

DEFAULT_GB = 10.0


class FeatureCache:
    """Past `TON_FEATURE_CACHE_GB`, over all models, the least recently used features are deleted."""

    def __init__(self, root: Path, tower: str) -> None:
        self._root, self._tower = root, tower
        self._limit = float(os.environ.get("TON_FEATURE_CACHE_GB", DEFAULT_GB)) * 1e9
        self._bytes = sum(size for _, size, _ in self._entries())

    def get(self, image: Path, encode: Callable[[Path], Tensor]) -> Tensor:
        file = self._file(image)
        with contextlib.suppress(FileNotFoundError, SafetensorError):
            os.utime(file)
            return load(file.read_bytes())["features"]
        features = encode(image)
        with replacing(file) as draft:
            save_file({"features": features.contiguous()}, draft)
            self._bytes += draft.stat().st_size
        if self._bytes > self._limit:
            self._evict()
        return features

    def _file(self, image: Path) -> Path:
        return self._root / self._tower / f"{image.stem}.safetensors"

    def _entries(self) -> list[tuple[int, int, Path]]:
        entries = []
        for file in self._root.glob("*/*.safetensors"):
            with contextlib.suppress(FileNotFoundError):  # another run may be evicting too
                stat = file.stat()
                entries.append((stat.st_mtime_ns, stat.st_size, file))
        return entries

    def _evict(self) -> None:
        entries = sorted(self._entries(), reverse=True)
        self._bytes = sum(size for _, size, _ in entries)
        while entries and self._bytes > 0.9 * self._limit:  # the slack keeps the folder from being listed each time
            _, size, file = entries.pop()
            file.unlink(missing_ok=True)
            self._bytes -= size
