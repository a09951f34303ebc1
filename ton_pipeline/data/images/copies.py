"""Finds held-out images that are copies of a training image, compressed again or resized."""

from collections.abc import Iterator, Mapping

import numpy as np
from PIL import Image

from ton_pipeline.data.examples import image_path
from ton_pipeline.project import Project

SIDE = 16
"""The side of the grey thumbnail by which candidates are found."""
NEAR, SAME, SAME_COLOUR = 16, 32, 24
"""The most that any pixel of a copy differs, of 255: in the thumbnails, at a closer look, and in colour."""
CLOSER, BLOCK = 192, 256


def thumbnail(image: Image.Image) -> bytes:
    return image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR).tobytes()


def copies(project: Project, held_out: Mapping[str, bytes], train: Mapping[str, bytes]) -> Iterator[tuple[str, str]]:
    """Yields the hash of each copy with its training image's. Both mappings give each stored image's thumbnail."""
    if not held_out or not train:
        return
    (own, own_NP), (known, known_MP) = _by_brightness(held_out), _by_brightness(train)
    mean_M, square_M = known_MP.mean(1), np.einsum("mp,mp->m", known_MP, known_MP)
    for start in range(0, len(own), BLOCK):
        block_BP = own_NP[start : start + BLOCK]
        low, high = np.searchsorted(mean_M, [block_BP[0].mean() - 3, block_BP[-1].mean() + 3])  # a copy is as bright
        nearest_B = low + (square_M[low:high] - 2 * block_BP @ known_MP[low:high].T).argmin(1) if high > low else []
        for name, pixels_P, other in zip(own[start:], block_BP, nearest_B, strict=False):
            if np.abs(pixels_P - known_MP[other]).max() <= NEAR and _alike(project, name, known[other]):
                yield name, known[other]


def _by_brightness(thumbnails: Mapping[str, bytes]) -> tuple[list[str], np.ndarray]:
    names = sorted(thumbnails, key=lambda name: (sum(thumbnails[name]), name))
    pixels = np.frombuffer(b"".join(thumbnails[name] for name in names), np.uint8).reshape(len(names), -1)
    return names, pixels.astype(np.float32) - 128


def _alike(project: Project, *names: str) -> bool:
    """Compares the images themselves: two receipts that differ in one digit have much the same thumbnail."""
    with Image.open(image_path(project, names[0])) as first, Image.open(image_path(project, names[1])) as second:
        width, height = min(first.size, second.size)

        def differ(mode: str, size: tuple[int, int]) -> int:
            a, b = (np.asarray(each.convert(mode).resize(size, Image.Resampling.BILINEAR)) for each in (first, second))
            return int(np.abs(a.astype(np.int16) - b).max())

        closer = max(1, min(CLOSER, width // 3)), max(1, min(CLOSER, height // 3))
        return differ("L", closer) <= SAME and differ("RGB", (8, 8)) <= SAME_COLOUR
