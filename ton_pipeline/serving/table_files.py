"""The table that `ton predict` reads, and the one that it writes."""

import base64
import csv
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ton_pipeline.data.files.cells import Number
from ton_pipeline.data.files.folders import files_in
from ton_pipeline.data.files.tables import Entry, HeaderScore, read_entries
from ton_pipeline.data.records.image_cells import SUFFIXES
from ton_pipeline.data.settings import Table
from ton_pipeline.errors import TonError
from ton_pipeline.results.spreadsheets import inert
from ton_pipeline.runtime.store.files import replacing
from ton_pipeline.serving.writing import writing_to

Columns = dict[str, list[Any]]


def read_table(path: Path, options: Table, header_score: HeaderScore) -> list[Entry]:
    """The records of a table file. A folder is read as a table of its images."""
    if path.is_dir():
        images = [file.relative_to(path).as_posix() for file in files_in(path) if file.suffix.lower() in SUFFIXES]
        if not images:
            raise TonError(f"The folder {path} has no images. Name a table, or a folder of images.")
        return [Entry(image, {"image": image}) for image in images]
    if path.suffix.lower() == ".parquet":
        try:
            return [Entry(path.name, cells) for cells in pq.read_table(path).to_pylist()]
        except pa.ArrowException as error:
            raise TonError(f"{path.name} is not a Parquet file that can be read: {error}") from error
    try:
        return list(read_entries(path, options, header_score))
    except TonError as error:  # the readers name the keys of an experiment, which are flags here
        raise TonError(
            str(error).replace("dataset.encoding", "--encoding").replace("dataset.sheet", "--sheet")
        ) from None


def writer_of(file: Path) -> Callable[[Columns], None]:
    writers = {".csv": _write_csv, ".jsonl": _write_json_lines, ".parquet": _write_parquet}
    if (write := writers.get(file.suffix.lower())) is None:
        raise TonError(f"--out: end the name {file.name} in one of {', '.join(writers)}.")

    def write_whole(columns: Columns) -> None:
        with writing_to(file), replacing(file) as draft:
            write(draft, columns)

    return write_whole


def _rows(columns: Columns) -> Iterable[Sequence[Any]]:
    return zip(*columns.values(), strict=True)


def _write_csv(file: Path, columns: Columns) -> None:
    """Writes UTF-8 with a byte-order mark, without which Excel misreads it."""
    with file.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as out:
        csv.writer(out).writerows([inert(_text(cell)) for cell in row] for row in [list(columns), *_rows(columns)])


def _write_json_lines(file: Path, columns: Columns) -> None:
    with file.open("w", encoding="utf-8", errors="backslashreplace") as out:
        out.writelines(_json(dict(zip(columns, row, strict=True))) + "\n" for row in _rows(columns))


def _write_parquet(file: Path, columns: Columns) -> None:
    arrays = {}
    for name, cells in columns.items():
        try:
            arrays[name] = pa.array(_typed(cells))
        except (pa.ArrowException, OverflowError):  # a column of several types, which a JSON file may have
            arrays[name] = pa.array(map(_text, cells), pa.string())
    pq.write_table(pa.table(arrays), file)


def _text(cell: Any) -> str | None:
    if isinstance(cell, list | tuple | dict):
        return _json(cell)
    return base64.b64encode(cell).decode() if isinstance(cell, bytes) else None if cell is None else str(cell)


def _json(value: Any) -> str:
    return json.dumps(_typed(value), ensure_ascii=False, default=_text)


def _typed(value: Any) -> Any:
    """A value fit for JSON: numbers that were read as text are numbers again, and NaN is null."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(item) for item in value]
    return json.loads(value) if isinstance(value, Number) else None if value != value else value
