"""Drawn scenes: tasks on which thinking helps only sometimes."""

import io
import random
from collections.abc import Iterator
from itertools import accumulate

from PIL import Image, ImageDraw, ImageFont

from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import Scenes

SIDE = 256
CELLS = 3
COLORS = ("#d62728", "#1f77b4", "#2ca02c", "#ff7f0e", "#9467bd", "#222222")
SHAPES = ("circle", "square", "triangle")
GOODS = ("Apple", "Bread", "Cake", "Coffee", "Eggs", "Jam", "Juice", "Milk", "Rice", "Salad", "Soup", "Tea")
PRINTED_TOTALS = 0.7
WITHOUT_THOUGHT = 0.04
"""The share of receipts whose thought is left to reverse thinking."""


def read(options: Scenes, context: Context) -> Iterator[Row]:
    rows = {"shapes": _shapes, "sums": _sums, "receipts": _receipts}[options.task]
    for index in range(options.scenes):
        yield from rows(random.Random(f"{context.seed}/{index}"), f"scene {index}")


def _shapes(rng: random.Random, where: str) -> Iterator[Row]:
    """The question shows the difficulty."""
    count, factor, addend = rng.randint(1, 4), rng.randint(2, 9), rng.randint(1, 9)
    images, product = [draw_scene(rng, count)], count * factor
    easy = {"difficulty": "easy", "objects": count}
    yield Row(images, "How many shapes are there?", str(count), columns=easy, where=where)
    yield Row(
        images,
        f"Count the shapes, multiply by {factor}, then add {addend}. What is the result?",
        str(product + addend),
        thought=f"I count {count}. {count} * {factor} = {product}. {product} + {addend} = {product + addend}.",
        columns={"difficulty": "hard", "objects": count},
        where=where,
    )


def _sums(rng: random.Random, where: str) -> Iterator[Row]:
    """Only the image shows the difficulty."""
    digits = [rng.randint(1, 9) for _ in range(rng.randint(1, 4))]
    image, cell = Image.new("RGB", (SIDE, SIDE), "white"), SIDE // 4
    pen, top = ImageDraw.Draw(image), rng.randint(cell, SIDE - cell)
    for place, digit in zip(sorted(rng.sample(range(4), len(digits))), digits, strict=True):
        middle, font = (cell * place + cell // 2, top), ImageFont.load_default(rng.randint(48, 64))
        pen.text(middle, str(digit), rng.choice(COLORS), font, anchor="mm")
    yield Row(
        [_png(image)],
        "What is the sum of the digits?",
        str(sum(digits)),
        thought=_addition(digits),
        columns={"difficulty": "easy" if len(digits) < 3 else "hard", "objects": len(digits)},
        where=where,
    )


def _receipts(rng: random.Random, where: str) -> Iterator[Row]:
    """Only the image shows the difficulty: a printed total can be read, and a missing one must be worked out."""
    prices = {name: rng.randint(1, 9) for name in rng.sample(GOODS, 3)}
    printed, with_thought = rng.random() < PRINTED_TOTALS, rng.random() >= WITHOUT_THOUGHT
    yield Row(
        [_draw_receipt(rng, prices, printed=printed)],
        "What is the total?",
        str(sum(prices.values())),
        thought=_addition(list(prices.values())) if with_thought else None,
        columns={"difficulty": "easy" if printed else "hard"},
        where=where,
    )


def _addition(numbers: list[int]) -> str:
    """A thought that reads the numbers, and adds them one at a time."""
    totals = list(accumulate(numbers))
    steps = [f" {a} + {b} = {total}." for a, b, total in zip(totals, numbers[1:], totals[1:], strict=False)]
    return f"I see {', '.join(map(str, numbers))}.{''.join(steps)}"


def _draw_receipt(rng: random.Random, prices: dict[str, int], *, printed: bool) -> bytes:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen, font, spacing = ImageDraw.Draw(image), ImageFont.load_default(rng.randint(36, 40)), 54
    left, right, top = rng.randint(10, 22), SIDE - rng.randint(10, 22), rng.randint(34, 48)
    lines = prices | ({"TOTAL": sum(prices.values())} if printed else {})
    for place, (name, amount) in enumerate(lines.items()):
        pen.text((left, top + place * spacing), name, "black", font, anchor="lm")
        pen.text((right, top + place * spacing), f"${amount}", "black", font, anchor="rm")
    rule = top + (len(prices) - 0.5) * spacing
    pen.line((left, rule, right, rule), "black", 2)
    return _png(image)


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
    return _png(image)


def _png(image: Image.Image) -> bytes:
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    return png.getvalue()
