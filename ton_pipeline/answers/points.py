"""The paper's continuous match, for the kind `point`."""

import math
import re

Point = tuple[float, ...]
Frame = tuple[float, float]
"""The width and height that the model gives the image. Stored answers use (1, 1)."""

UNIT: Frame = (1.0, 1.0)
TOLERANCE = 0.14
_NUMBER = re.compile(r"-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?")
_QWEN_JSON = re.compile(r'\[?\s*\{\s*"(?:point|bbox)(?:_2d)?":\s*(\[[^\]]*\])\s*(?:,\s*"label":\s*"[^"]*"\s*)?\}\s*\]?')


def read_point(text: str, frame: Frame = UNIT) -> Point | None:
    """`[x, y]` or `[x1, y1, x2, y2]`, scaled to 0 to 1. Qwen's own ways to write them count too."""
    text = text.strip().rstrip(".")
    text = found[1] if (found := _QWEN_JSON.fullmatch(text)) else text.replace("),(", ",")
    parts = re.split(r"[,;\s]+", text.strip("[]() "))
    if len(parts) not in (2, 4) or not all(len(part) < 32 and _NUMBER.fullmatch(part) for part in parts):
        return None
    return tuple(float(part) / frame[index % 2] for index, part in enumerate(parts))


def centre(point: Point) -> Point:
    return point if len(point) == 2 else ((point[0] + point[2]) / 2, (point[1] + point[3]) / 2)


def in_frame(point: Point, frame: Frame) -> list[float]:
    """The point, or the box's centre, as the model is to write it."""
    scaled = (value * side for value, side in zip(centre(point), frame, strict=True))
    return [round(value, 3) if frame == UNIT else round(value) for value in scaled]


def continuous_match(answer: Point, gold: Point, tolerance: float) -> bool:
    """Inside the gold box, or within `tolerance` of the gold point. Points off the image never match."""
    x, y = centre(answer)
    if not all(0 <= value <= 1 for value in (*answer, *gold)):
        return False
    if len(gold) == 4:
        return gold[0] <= x <= gold[2] and gold[1] <= y <= gold[3]
    return math.dist((x, y), gold) <= tolerance + 1e-9
