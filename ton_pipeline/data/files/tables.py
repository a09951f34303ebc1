"""Table files as people save them, read into records whose cells are as typed."""

import csv
import datetime
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ton_pipeline.data.files.cells import Noted, Number
from ton_pipeline.data.records.image_cells import is_image
from ton_pipeline.data.settings import Table
from ton_pipeline.errors import TonError, suggest

HEADER_ROWS = 50
"""How far down the header may stand, below titles and empty rows."""
SEPARATORS = ",;\t|"
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
Grid = Iterable[tuple[int, list[Any]]]
HeaderScore = Callable[[list[Any]], int]


@dataclass(frozen=True, slots=True)
class Entry:
    where: str
    cells: dict[str, Any]
    problem: str | None = None


def read_entries(file: Path, options: Table, header_score: HeaderScore) -> Iterator[Entry]:
    """A table file's records. `header_score` says how many of the wanted columns a row names."""
    suffix = file.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        return _under_header(file, _sheet(file, options.sheet, header_score), header_score)
    if suffix not in TEXT_SUFFIXES:
        raise TonError(f"{file.name}: save it as CSV, TSV, JSON, JSON Lines, Parquet or xlsx, with that ending.")
    try:
        text = file.read_text(encoding=options.encoding)
    except (UnicodeError, LookupError) as error:
        raise TonError(
            f"{file.name} is not {options.encoding.removesuffix('-sig')} text. Save it as UTF-8, "
            "or set `dataset.encoding`, to `cp1252` or `utf-16` for example."
        ) from error
    if "json" in suffix:
        return _json(file, text)
    return _under_header(file, _delimited(file, text, header_score), header_score)


def _json(file: Path, text: str) -> Iterator[Entry]:
    decode = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=lambda _: None).decode
    try:
        whole = decode(text)
    except (ValueError, RecursionError) as error:
        if file.suffix.lower() == ".json" and not str(error).startswith("Extra data"):
            raise TonError(f"{file.name} is not valid JSON: {error}.") from error
        whole = None
    if isinstance(whole, dict):
        lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(whole) > 1 and all(isinstance(value, dict) for value in whole.values()):  # records by their ids
            whole = [{"id": key, **record} for key, record in whole.items()]
        else:
            wrapped = len(lists) == 1 and not any("image" in key.lower() or key == "messages" for key in whole)
            whole = lists[0] if wrapped else [whole]
    if isinstance(whole, list):
        yield from (_json_entry(f"{file.name} record {number}", record) for number, record in enumerate(whole, 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield _json_entry(f"{file.name} line {number}", decode(line))
            except (ValueError, RecursionError) as error:
                yield Entry(f"{file.name} line {number}", {}, f"the line is not valid JSON: {error}")


def _json_entry(where: str, record: Any) -> Entry:
    return Entry(where, record) if isinstance(record, dict) else Entry(where, {}, "the record is not a JSON object")


def _delimited(file: Path, text: str, header_score: HeaderScore) -> Grid:
    """The rows of a CSV or TSV file, cut at the separator under which some early line reads best as the header."""
    csv.field_size_limit(2**31 - 1)  # an overlong cell rejects its row later, by name
    lines = text.split("\n", HEADER_ROWS)[:HEADER_ROWS]
    fits = {
        (separator, index): (header_score(cells), len(cells), -index)
        for index, line in enumerate(lines)
        for separator in SEPARATORS
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    }
    separator, start = max(fits, key=lambda choice: fits[choice] if fits[choice][0] else (0, 0, 0), default=(",", 0))
    # Reading starts at the header, so that a stray quote in a title cannot swallow it.
    lines, at = text.split("\n"), start
    while at < len(lines):
        cells, taken = _record(lines, at, separator)
        if cells is None and separator == "\t":  # a TSV file is often written with no quoting at all
            cells, taken = [Noted(cell, "quotes") if '"' in cell else cell for cell in lines[at].split("\t")], 1
        elif cells is None:
            raise TonError(f"{file.name} line {at + 1}: a quote opens and never closes. Close it, or double it.")
        yield at + 1, cells
        at += taken


def _record(lines: list[str], at: int, separator: str) -> tuple[list[str] | None, int]:
    """The cells that start at a line, and how many lines they take. None where a quote runs on into another row."""

    def until_the_next_row() -> Iterator[str]:
        for number in range(at, len(lines)):
            if number > at and len(cells := lines[number].split(separator)) > 1 and _has_image(cells):
                break
            yield lines[number] + "\n"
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


def _sheet(file: Path, wanted: str | None, header_score: HeaderScore) -> Grid:
    import openpyxl

    try:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise TonError(f"{file.name} is not an xlsx workbook. Save it as one, or as CSV.") from error
    try:
        if wanted is not None and wanted not in book.sheetnames:
            raise TonError(f"dataset.sheet: {file.name} has no sheet `{wanted}`. {suggest(wanted, book.sheetnames)}")
        tables = [
            sheet
            for sheet in book.worksheets
            if wanted in (None, sheet.title)
            and any(header_score(list(row)) > 1 for row in sheet.iter_rows(max_row=HEADER_ROWS, values_only=True))
        ]
        if len(tables) > 1:
            names = ", ".join(sheet.title for sheet in tables)
            raise TonError(f"dataset.sheet: {file.name} has a table on several sheets. Name one of: {names}.")
        sheet = tables[0] if tables else book[wanted] if wanted else book.worksheets[0]
        sheet.reset_dimensions()  # some programs record a wrong size
        for number, row in enumerate(sheet.iter_rows(), 1):
            yield number, [_shown(cell.value, cell.number_format) for cell in row]
    finally:
        book.close()


def _shown(value: Any, number_format: str | None) -> str:
    """A cell as the spreadsheet shows it, where that loses no digit: 7 in the format 000 is `007`."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        digits = re.fullmatch(r"(0+)(?:\.(0+))?(%?)", number_format or "")
        if digits is None:
            return f"{value:.15g}"
        value, decimals = value * (100 if digits[3] else 1), len(digits[2] or "")
        padded = f"{value:0{len(digits[1]) + (decimals and decimals + 1)}.{decimals}f}"
        return (padded if f"{float(padded):.15g}" == f"{value:.15g}" else f"{value:.15g}") + digits[3]
    if isinstance(value, datetime.datetime):
        if value.time() != datetime.time() and not value.second and "s" not in (number_format or "s").lower():
            return Noted(value.isoformat(" ", "minutes"), "times")
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.time | datetime.timedelta):
        return _clock(value, (number_format or "").lower())
    return "" if value is None else str(value)


def _clock(value: datetime.time | datetime.timedelta, number_format: str) -> str:
    """A time as text, without its seconds where the sheet hides them and they are zero."""
    span = value if isinstance(value, datetime.timedelta) else None
    seconds = round(span.total_seconds()) if span is not None else value.hour * 3600 + value.minute * 60 + value.second  # type: ignore[union-attr]
    hours, minutes, seconds = seconds // 3600, seconds // 60 % 60, seconds % 60
    half = "" if "am/pm" not in number_format else " AM" if hours < 12 else " PM"
    parts = [
        f"{(hours - 1) % 12 + 1 if half else hours:0{1 + ('hh' in number_format)}}",
        f"{minutes:02}",
        f"{seconds:02}",
    ]
    shown = (
        ":".join(parts[int("h" not in number_format and not hours) : 2 + bool("s" in number_format or seconds)]) + half
    )
    return shown if shown == str(value) else Noted(shown, "times")


def _under_header(file: Path, grid: Grid, header_score: HeaderScore) -> Iterator[Entry]:
    rows = ((number, cells) for number, cells in grid if any(cell.strip() for cell in cells))
    top = list(islice(rows, HEADER_ROWS))
    if not top:
        raise TonError(f"{file.name} is empty.")
    start = max(range(len(top)), key=lambda index: header_score(top[index][1]))
    header = [cell.strip() for cell in top[start][1]]
    names = [name.casefold() for name in header if name]
    for name in sorted({name for name in names if names.count(name) > 1}):
        raise TonError(f"{file.name}: two columns are called `{name}`. Rename one.")
    width = max(index for index, name in enumerate(header) if name) + 1
    for source in (top[start + 1 :], rows):
        for number, cells in source:
            if [cell.strip() for cell in cells] == header:  # repeated on each printed page, or where files were joined
                continue
            spilled = any(cell.strip() for cell in cells[width:])
            problem = "the row has more cells than the header. Quote cells that hold the separator" if spilled else None
            padded = cells + [""] * (width - len(cells))
            yield Entry(f"{file.name} row {number}", {n: c for n, c in zip(header, padded, strict=False) if n}, problem)
