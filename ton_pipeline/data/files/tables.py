"""Table files as people save them, read into records whose cells are as typed."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ton_pipeline.data.files.cells import Number
from ton_pipeline.data.files.delimited import HEADER_ROWS, Grid, delimited_rows
from ton_pipeline.data.files.delimited import HeaderScore as HeaderScore
from ton_pipeline.data.files.sheets import sheet_rows
from ton_pipeline.data.limits import MAX_RECORD, check_columns, record_too_long
from ton_pipeline.data.settings import Table
from ton_pipeline.errors import TonError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
_decode = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=lambda _: None).decode


@dataclass(frozen=True, slots=True)
class Entry:
    where: str
    cells: dict[str, Any]
    problem: str | None = None


def read_entries(file: Path, options: Table, header_score: HeaderScore) -> Iterator[Entry]:
    """A table file's records. `header_score` says how many of the wanted columns a row names."""
    suffix = file.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        return _under_header(file, sheet_rows(file, options.sheet, header_score), header_score)
    if suffix not in TEXT_SUFFIXES:
        raise TonError(f"{file.name}: save it as CSV, TSV, JSON, JSON Lines, Parquet or xlsx, with that ending.")
    lines = _lines(file, options.encoding)
    if "json" in suffix:
        return _json(file, lines)
    return _under_header(file, delimited_rows(file.name, lines, header_score), header_score)


def _lines(file: Path, encoding: str) -> Iterator[str]:
    """An overlong line is never read whole. Only a .json file may have all its records on one."""
    longest = -1 if file.suffix.lower() == ".json" else MAX_RECORD + 1
    try:
        with file.open(encoding=encoding) as text:
            for number, line in enumerate(iter(lambda: text.readline(longest), ""), 1):
                if len(line) == longest:
                    raise record_too_long(f"{file.name} line {number}")
                yield line
    except (UnicodeError, LookupError) as error:
        raise TonError(
            f"{file.name} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, "
            "or set `dataset.encoding`, to `cp1252` or `utf-16` for example."
        ) from error


def _json(file: Path, lines: Iterator[str]) -> Iterator[Entry]:
    """A file of either ending may hold one JSON value, or one on each line."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    top = list(islice(numbered, 2))
    if len(top) < 2 or _json_line("", top[0][1]).problem:
        top += numbered
        if (records := _whole_json(file, top)) is not None:
            yield from (_json_entry(f"{file.name} record {n}", record) for n, record in enumerate(records, 1))
            return
    yield from (_json_line(f"{file.name} line {number}", line) for number, line in chain(top, numbered))


def _whole_json(file: Path, lines: list[tuple[int, str]]) -> list[Any] | None:
    """The records, if the lines are together one list or object."""
    before = [0, *(number for number, _ in lines)]  # blank lines are put back, for the line that an error names
    try:
        whole = _decode("".join("\n" * (n - last - 1) + line for last, (n, line) in zip(before, lines, strict=False)))
    except (ValueError, RecursionError) as error:
        if file.suffix.lower() == ".json" and not str(error).startswith("Extra data"):
            raise TonError(f"{file.name} is not valid JSON: {error}.") from error
        return None
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else None
    if len(whole) > 1 and all(isinstance(value, dict) for value in whole.values()) and "request" not in whole:
        return [{"id": key, **record} for key, record in whole.items()]  # records by their ids
    lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) != 1 or any("image" in key.lower() or key == "question" for key in whole):
        return [whole]
    return lists[0] if lists[0][0].keys().isdisjoint(("role", "from")) else [whole]  # messages are not records


def _json_line(where: str, line: str) -> Entry:
    try:
        return _json_entry(where, _decode(line.removesuffix("\n")))
    except (ValueError, RecursionError) as error:
        return Entry(where, {}, f"the line is not valid JSON: {error}")


def _json_entry(where: str, record: Any) -> Entry:
    return Entry(where, record) if isinstance(record, dict) else Entry(where, {}, "the record is not a JSON object")


def _under_header(file: Path, grid: Grid, header_score: HeaderScore) -> Iterator[Entry]:
    rows = ((number, cells) for number, cells in grid if any(cell.strip() for cell in cells))
    top = list(islice(rows, HEADER_ROWS))
    if not top:
        raise TonError(f"{file.name} is empty.")
    start = max(range(len(top)), key=lambda index: header_score(top[index][1]))
    header = [cell.strip() for cell in top[start][1]]
    names = [name.casefold() for name in header if name]
    check_columns(file.name, len(names))
    for name in sorted({name for name in names if names.count(name) > 1}):
        raise TonError(
            f"{file.name}: two columns are called `{name[:60]}`. Rename one, or add the header if it is missing."
        )
    width = max(index for index, name in enumerate(header) if name) + 1
    for source in (top[start + 1 :], rows):
        for number, cells in source:
            if [cell.strip() for cell in cells] == header:  # repeated on each printed page, or where files were joined
                continue
            spilled = any(cell.strip() for cell in cells[width:])
            problem = "the row has more cells than the header. Quote cells that hold the separator" if spilled else None
            padded = cells + [""] * (width - len(cells))
            yield Entry(f"{file.name} row {number}", {n: c for n, c in zip(header, padded, strict=False) if n}, problem)
