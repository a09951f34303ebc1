"""What an image becomes for a model of a known family: its tokens in the prompt, and the vision tower's inputs."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image as Pillow
from torch import Tensor

from ton_pipeline.packed.sequences import Ids


class Slot(NamedTuple):
    """The tokens that stand for one image. In Qwen's models it also has a grid of patches."""

    ids: Ids
    grid: Tensor | None


class ImageTokens:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._slot_of_size = functools.lru_cache(maxsize=4096)(self._measure)
        self.pixels = functools.lru_cache(maxsize=32)(self._read_pixels)

    def slot(self, image: Path) -> Slot:
        """It depends on the image's size alone, so no pixel is read."""
        with Pillow.open(image) as opened:
            return self._slot_of_size(opened.size)

    def _measure(self, size: tuple[int, int]) -> Slot:
        placeholder, blank = str(self._processor.image_token), Pillow.new("RGB", size, "white")
        out = self._processor(text=[placeholder], images=[[blank]], add_special_tokens=False, return_tensors="pt")
        return Slot(tuple(out["input_ids"][0].tolist()), out.get("image_grid_thw"))

    def _read_pixels(self, image: Path) -> dict[str, Tensor]:
        with Pillow.open(image) as opened:
            return dict(self._processor.image_processor(images=[[opened]], return_tensors="pt"))


def expanded(ids: Ids, placeholder: int, slots: Sequence[Slot]) -> Ids:
    """The tokens with each image's placeholder replaced by its slot."""
    pending = iter(slots)
    pieces = [next(pending).ids if token == placeholder else (token,) for token in ids]
    return tuple(token for piece in pieces for token in piece)
