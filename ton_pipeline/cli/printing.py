"""Query results on a terminal, in a spreadsheet or as JSON. Text from users and models stays text in each."""

import contextlib
import csv
import json
import math
import re
import sys
from decimal import Decimal
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len, chop_cells

from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.results.spreadsheets import inert
from ton_pipeline.results.warehouse.query import Result, query

CELL_WIDTH = 70


def print_table(result: Result) -> None:
    """A table wider than the terminal runs on, because a squeezed one would cut its numbers."""
    rows = [[_cell(value) for value in row] for row in [result.columns, *result.rows]]
    widths = [min(CELL_WIDTH, max(map(cell_len, column))) or 1 for column in zip(*rows, strict=True)]
    numeric = [any(isinstance(row[n], int | float | Decimal) for row in result.rows) for n in range(len(widths))]
    for number, row in enumerate(rows):
        folded = [[text] if cell_len(text) <= w else chop_cells(text, w) for text, w in zip(row, widths, strict=True)]
        for line in zip_longest(*folded, fillvalue=""):
            print("  ".join(map(_padded, line, widths, numeric)).rstrip())
        if not number:
            print("─" * (sum(widths) + 2 * len(widths) - 2))


def _padded(text: str, width: int, right: bool) -> str:
    space = " " * (width - cell_len(text))
    return space + text if right else text + space


def print_out_of_date(project: Project) -> None:
    with contextlib.suppress(TonError):  # the first training can be queried before there is a warehouse
        for experiment, reason in query(project, "FROM out_of_date").rows:
            stop = "" if reason.endswith((".", "?")) else "."
            note = f"Note: {experiment} is out of date: {reason}{stop} `history.NAME` has every stored result."
            print(printable(note), file=sys.stderr)


def print_csv(result: Result) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(inert, row) for row in [result.columns, *result.rows])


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


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value
