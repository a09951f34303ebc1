"""Brings images of more than 8 bits a pixel down to 8, on one scale for a whole dataset."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from PIL import Image

PixelRange = tuple[float, float]
"""The values that become black and white."""
BITS = (8, 10, 12, 13, 14, 16)
"""A 16-bit file often holds fewer."""


@dataclass(frozen=True, slots=True)
class Depth:
    """The values that one deep image uses."""

    own_range: PixelRange
    """The range that holds every pixel of it."""
    lowest: float
    highest: float
    """Both leave out lone pixels, which a faulty sensor gives."""
    may_be_unit: bool
    """Its pixels are of a type that may run from 0 to 1."""


def depth_of(image: Image.Image) -> Depth | None:
    """None for an image of 8 bits."""
    if not (image.mode.startswith("I") or image.mode == "F"):
        return None
    pixels = np.nan_to_num(np.asarray(image.convert("F")), posinf=0, neginf=0)
    may_be_unit = not image.mode.startswith("I;16")
    own_range = _range_for(float(pixels.min()), float(pixels.max()), may_be_unit=may_be_unit)
    neighbours = [(pixels[1:], pixels[:-1]), (pixels[:, 1:], pixels[:, :-1])]
    neighbours = [pair for pair in neighbours if pair[0].size] or [(pixels, pixels)]
    lowest = min(float(np.maximum(*pair).min()) for pair in neighbours)
    highest = max(float(np.minimum(*pair).max()) for pair in neighbours)
    return Depth(own_range, lowest, highest, may_be_unit)


def shared_range(depths: Collection[Depth]) -> PixelRange | None:
    """The fewest bits that hold all the images, or None if there is none."""
    if not depths:
        return None
    lowest, highest = min(depth.lowest for depth in depths), max(depth.highest for depth in depths)
    return _range_for(lowest, highest, may_be_unit=all(depth.may_be_unit for depth in depths))


def eight_bit(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    black, white = pixel_range
    return image.convert("F").point(lambda value: (value - black) * (255 / (white - black)) + 0.5).convert("L")


def _range_for(lowest: float, highest: float, *, may_be_unit: bool) -> PixelRange:
    black = min(lowest, 0)
    fitting = (2**bits - 1 for bits in ((1, *BITS) if may_be_unit else BITS) if highest - black < 2**bits - 0.5)
    return black, black + next(fitting, highest - black)
