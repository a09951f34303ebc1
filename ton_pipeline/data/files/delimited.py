"""The rows of a CSV or TSV file, read a line at a time."""

import csv
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from ton_pipeline.data.limits import MAX_RECORD, check_columns, record_too_long
from ton_pipeline.data.records.image_cells import is_image
from ton_pipeline.errors import TonError

HEADER_ROWS = 50
"""How far down the header may stand, below titles and empty rows."""
HEADER_LENGTH = 200_000
SEPARATORS = ",;\t|"
Grid = Iterable[tuple[int, list[Any]]]
"""Each row's number and cells."""
HeaderScore = Callable[[list[Any]], int]
"""Says how many of the wanted columns a row names."""


def delimited_rows(name: str, lines: Iterator[str], header_score: HeaderScore) -> Grid:
    """The rows, cut at the separator under which some early line reads best as the header."""
    csv.field_size_limit(MAX_RECORD)
    top = list(islice(lines, HEADER_ROWS))
    fits = {
        (separator, index): (header_score(cells), len(cells), -index)
        for index, line in enumerate(top)
        for separator in SEPARATORS
        for cells in csv.reader([line[:HEADER_LENGTH].removesuffix("\n")], delimiter=separator, skipinitialspace=True)
    }
    separator, start = max(fits, key=lambda choice: fits[choice] if fits[choice][0] else (0, 0, 0), default=(",", 0))
    # Reading starts at the header, so that a stray quote in a title cannot swallow it.
    ahead, number = deque(top[start:]), start + 1
    while ahead:
        cells, taken = _record(f"{name} line {number}", ahead, lines, separator)
        if cells is None and separator == "\t":  # a TSV file is often written with no quoting at all
            cells = ahead[0].removesuffix("\n").split("\t")
        elif cells is None:
            raise TonError(f"{name} line {number}: a quote opens and never closes. Close it, or double it.")
        check_columns(f"{name} line {number}", len(cells) - cells.count(""))
        yield number, cells
        for _ in range(taken):
            ahead.popleft()
        ahead.extend(islice(lines, 0 if ahead else 1))
        number += taken


def _record(where: str, ahead: deque[str], lines: Iterator[str], separator: str) -> tuple[list[str] | None, int]:
    """The cells that start at the first line `ahead`, and how many lines they take. Those that it reads join `ahead`.

    The cells are None where a quote runs on into another row.
    """

    def following() -> Iterator[str]:
        yield from ahead
        for line in lines:
            ahead.append(line)
            yield line

    def until_the_next_row() -> Iterator[str]:
        length = 0
        for index, line in enumerate(following()):
            if index and len(cells := line.removesuffix("\n").split(separator)) > 1 and _has_image(cells):
                break
            if (length := length + len(line)) > MAX_RECORD:
                raise record_too_long(where)
            yield line if line.endswith("\n") else line + "\n"
        raise csv.Error

    reader = csv.reader(until_the_next_row(), delimiter=separator, skipinitialspace=True, strict=separator == "\t")
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return None, 1


def _has_image(cells: list[str]) -> bool:
    """Whether a cell names an image. One that follows the end of a quoted cell is the rest of the row before."""
    for cell in cells:
        if is_image(cell.strip('"') if cell.count('"') == 2 else cell):
            return True
        if cell.count('"') % 2:
            break
    return False
