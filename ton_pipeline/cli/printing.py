"""Query results on a terminal, in a spreadsheet or as JSON. Text from users and models stays text in each."""

import csv
import json
import math
import re
import sys
from decimal import Decimal
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ton_pipeline.warehouse.query import Result

CELL_WIDTH = 70


def print_table(result: Result) -> None:
    """A table wider than the terminal runs on, because a squeezed one would cut its numbers."""
    cells = [[_cell(value) for value in row] for row in result.rows]
    table, total = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True), 0
    for index, name in enumerate(map(_cell, result.columns)):
        numeric = any(isinstance(row[index], int | float | Decimal) for row in result.rows)
        table.add_column(Text(name), justify="right" if numeric else "left", max_width=CELL_WIDTH, overflow="fold")
        total += min(CELL_WIDTH, max(map(cell_len, [name, *(row[index] for row in cells)]))) + 3
    for row in cells:
        table.add_row(*map(Text, row))
    Console(width=total).print(table)


def print_csv(result: Result) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(_inert, row) for row in [result.columns, *result.rows])


def print_json(result: Result) -> None:
    print(json.dumps(_jsonable(result.records()), default=str))


def _cell(value: Any) -> str:
    text = (
        "" if value is None else f"{value:.3f}" if isinstance(value, float) and abs(value or 1) >= 1e-3 else str(value)
    )
    return printable(text)


def printable(text: str) -> str:
    """Control characters are spelled out, so that they cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    formula = isinstance(value, str) and re.match(r"\s*[=+@-]", value) and not re.fullmatch(r"[+-]?\d*\.?\d*", value)
    return f"'{value}" if formula else value


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value
