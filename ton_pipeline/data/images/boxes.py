"""Points and boxes, from the units that a source writes them in to the range 0 to 1."""

import json

from ton_pipeline.answers.accepted import accepted, write_gold
from ton_pipeline.answers.points import Point, read_point
from ton_pipeline.data.rows import BadRecordError, Row
from ton_pipeline.data.settings import Source

OVERHANG = 0.02
"""The share of a side by which a box may reach past the image. It is cut there."""


def to_unit(row: Row, source: Source, size: tuple[int, int]) -> None:
    """Scales the row's gold to 0 to 1. Unless the source says otherwise, one with a value of 2 or more is in pixels."""
    points = [point for answer in accepted(row.answer) if (point := read_point(answer))]
    units = getattr(source, "coordinates", None) or ("pixels" if max(map(max, points)) >= 2 else "unit")
    layout = getattr(source, "box", None) or ("xywh" if row.sized_box else "xyxy")
    frame = {"unit": (1, 1), "thousandths": (1000, 1000), "percent": (100, 100), "pixels": size}[units]
    scaled = [tuple(v / frame[n % 2] for n, v in enumerate(corners(point, layout))) for point in points]
    for point in scaled:
        if min(point) < -OVERHANG or max(point) > 1 + OVERHANG:
            raise BadRecordError(
                f"the answer {row.answer[:60]}, read in {units}, lies outside the image of {size[0]}x{size[1]}. "
                "`dataset.coordinates` sets its units"
            )
        if len(point) == 4 and (point[0] > point[2] or point[1] > point[3]):
            raise BadRecordError(
                f"the box {row.answer[:60]} ends before it starts. For a width and a height, set `dataset.box: xywh`"
            )
    if scaled != points or any(clipped(point) != list(point) for point in scaled):
        row.answer = write_gold([json.dumps([round(value, 4) for value in clipped(point)]) for point in scaled])
        row.note("pixels")


def corners(point: Point, layout: str) -> Point:
    if len(point) == 2 or layout == "xyxy":
        return point
    x, y, width, height = point
    left, top = (x, y) if layout == "xywh" else (x - width / 2, y - height / 2)
    return left, top, left + width, top + height


def clipped(point: Point) -> list[float]:
    return [min(1.0, max(0.0, value)) for value in point]
