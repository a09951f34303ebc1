"""Charts and thumbnails as `data:` addresses, for pages that need no other file."""

import base64
import io
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

Points = Sequence[tuple[float, float]]


def thumbnail(file: Path, side: int) -> str:
    with Image.open(file) as image:
        image.thumbnail((side, side))
        image.save(picture := io.BytesIO(), "JPEG", quality=80)
    return _address(picture, "jpeg")


def chart(
    lines: Mapping[str, Points], x: str, y: str, marks: Mapping[str, Points] | None = None, *, wide: bool = False
) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(6, 3.8) if wide else (3.6, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    if all(isinstance(at, int) for points in lines.values() for at, _ in points):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    for (name, points), style in zip(lines.items(), itertools.cycle(["-", "--", ":", "-."])):
        axes.plot(*zip(*points, strict=True), style, label=name, linewidth=1.2, marker="." if len(points) < 10 else "")
    for number, ((name, points), marker) in enumerate(zip((marks or {}).items(), "os^Dv*p", strict=False)):
        fill = "none" if number else "black"  # the first is the model's own, and no other may hide it
        axes.plot(*zip(*points, strict=True), marker, label=name, color="black", markerfacecolor=fill, markersize=7)
    if len(lines) + len(marks or {}) > 1:
        figure.legend(loc="outside upper center", ncols=3, fontsize=8, frameon=False, columnspacing=1)
    figure.savefig(picture := io.BytesIO(), format="png", dpi=160)
    return _address(picture, "png")


def _address(picture: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture.getvalue()).decode()}"
