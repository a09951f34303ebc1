"""The rows of an xlsx workbook, with each cell as the spreadsheet shows it."""

import datetime
import re
import zipfile
from pathlib import Path
from typing import Any

from ton_pipeline.data.files.delimited import HEADER_ROWS, Grid, HeaderScore
from ton_pipeline.errors import TonError, suggest


def sheet_rows(file: Path, wanted: str | None, header_score: HeaderScore) -> Grid:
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
            return value.isoformat(" ", "minutes")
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
    first = int("h" not in number_format and not hours)
    return ":".join(parts[first : 3 if "s" in number_format or seconds else 2]) + half
