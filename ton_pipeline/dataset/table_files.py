"""Table files as people save them, read into records whose cells are as typed."""

import csv
import datetime
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ton_pipeline.errors import TonError, suggest
from ton_pipeline.experiment.dataset_keys import Table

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
    """`header_score` says how many of the wanted columns a row names."""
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


def parquet_entries(files: Iterable[Path]) -> Iterator[Entry]:
    """A few rows at a time, because they may hold the images themselves."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    for file in files:
        try:
            records = (record for batch in pq.ParquetFile(file).iter_batches(64) for record in batch.to_pylist())
            yield from (Entry(f"{file.name} row {number}", cells) for number, cells in enumerate(records, 1))
        except (pa.ArrowInvalid, OSError) as error:
            raise TonError(f"{file.name} is not a whole Parquet file: {error}") from error


def _json(file: Path, text: str) -> Iterator[Entry]:
    # Numbers stay as they are written: 1.10 is not 1.1.
    decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None).decode
    try:
        whole = decode(text)
    except (ValueError, RecursionError) as error:
        if file.suffix.lower() == ".json" and not str(error).startswith("Extra data"):
            raise TonError(f"{file.name} is not valid JSON: {error}.") from error
        whole = None
    if isinstance(whole, dict):
        lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        whole = lists[0] if len(lists) == 1 and not any("image" in key.lower() for key in whole) else [whole]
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
    """The separator is the one under which some early line reads best as the header."""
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
    body = io.StringIO(text.split("\n", start)[-1])
    reader = csv.reader(_closed_quotes(body), delimiter=separator, skipinitialspace=True)
    line = start + 1
    for cells in reader:
        if cells and cells[-1].endswith(_END):
            if cells != [_END]:
                raise TonError(f"{file.name} line {line}: a quote opens and never closes. Close it, or double it.")
            return
        yield line, cells
        line = start + reader.line_num + 1


_END = "\0end"


def _closed_quotes(lines: Iterable[str]) -> Iterator[str]:
    """Adds a last line, which an unclosed quote takes into its cell."""
    for line in lines:
        yield line if line.endswith("\n") else f"{line}\n"
    yield _END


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
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value)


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
