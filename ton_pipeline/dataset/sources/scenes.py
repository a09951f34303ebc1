"""Drawn scenes with an easy and a hard question each: a task on which thinking helps only sometimes."""

import io
import random
from collections.abc import Iterator

from PIL import Image, ImageDraw

from ton_pipeline.dataset.options import Scenes
from ton_pipeline.dataset.rows import Context, Row

SIDE = 256
CELLS = 3
COLORS = ("#d62728", "#1f77b4", "#2ca02c", "#ff7f0e", "#9467bd", "#222222")
SHAPES = ("circle", "square", "triangle")


def read(options: Scenes, context: Context) -> Iterator[Row]:
    for index in range(options.scenes):
        rng = random.Random(f"{context.seed}/{index}")
        count, factor, addend = rng.randint(1, 4), rng.randint(2, 9), rng.randint(1, 9)
        images, where, product = [draw_scene(rng, count)], f"scene {index}", count * factor
        yield Row(
            images,
            "How many shapes are there?",
            str(count),
            columns={"difficulty": "easy", "objects": count},
            where=where,
        )
        yield Row(
            images,
            f"Count the shapes, multiply by {factor}, then add {addend}. What is the result?",
            str(product + addend),
            thought=f"I count {count}. {count} * {factor} = {product}. {product} + {addend} = {product + addend}.",
            columns={"difficulty": "hard", "objects": count},
            where=where,
        )


def draw_scene(rng: random.Random, count: int) -> bytes:
    """A PNG of `count` shapes, each in a cell of its own so that none hides another."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen, cell = ImageDraw.Draw(image), SIDE // CELLS
    for place in rng.sample(range(CELLS**2), count):
        size = rng.randint(cell // 2, 3 * cell // 4)
        left, top = (cell * line + rng.randint(4, cell - size - 4) for line in divmod(place, CELLS))
        right, bottom, color, shape = left + size, top + size, rng.choice(COLORS), rng.choice(SHAPES)
        if shape == "triangle":
            pen.polygon([(left, bottom), (right, bottom), (left + size // 2, top)], color)
        else:
            (pen.ellipse if shape == "circle" else pen.rectangle)((left, top, right, bottom), color)
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    return png.getvalue()
