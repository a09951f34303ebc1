"""Parquet files, read a few rows at a time, because they may hold the images themselves."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ton_pipeline.data.files.tables import Entry
from ton_pipeline.errors import TonError

BATCH = 64


def parquet_entries(files: Sequence[Path]) -> Iterator[Entry]:
    for file in files:
        with _opened(file) as table:
            names = _class_names(table.schema_arrow)
            records = (record for batch in table.iter_batches(BATCH) for record in batch.to_pylist())
            yield from (_entry(file, number, cells, names) for number, cells in enumerate(records, 1))


def shuffled_entries(files: Sequence[Path], seed: int, scratch: Path) -> Iterator[Entry]:
    """The files' records in a seeded order. Parquet cannot give one row cheaply, so they are unpacked in `scratch`."""
    scratch.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        folder, tables = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch))), []
        for index, file in enumerate(files):
            with _opened(file) as table, pa.ipc.new_file(folder / str(index), table.schema_arrow) as unpacked:
                for batch in table.iter_batches(BATCH):
                    unpacked.write(batch)
            tables.append(pa.ipc.open_file(stack.enter_context(pa.memory_map(str(folder / str(index))))).read_all())
        names = [_class_names(table.schema) for table in tables]
        starts = np.cumsum([0, *map(len, tables)])
        for place in np.random.default_rng(abs(seed)).permutation(starts[-1]):
            index = int(np.searchsorted(starts, place, "right")) - 1
            row = int(place - starts[index])
            yield _entry(files[index], row + 1, tables[index].slice(row, 1).to_pylist()[0], names[index])


def named_classes(cells: dict[str, Any], names: dict[str, list[str]]) -> dict[str, Any]:
    """Class numbers become their names. A test split often has -1, for a label that is withheld."""

    def name(number: int | None, known: list[str]) -> str | None:
        return known[number] if number is not None and 0 <= number < len(known) else None

    return cells | {column: name(cells[column], known) for column, known in names.items()}


def _entry(file: Path, number: int, cells: dict[str, Any], names: dict[str, list[str]]) -> Entry:
    return Entry(f"{file.name} row {number}", named_classes(cells, names))


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each class column's numbers, which the library `datasets` keeps in the file's metadata."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and column in schema.names
    }


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        yield pq.ParquetFile(file)
    except (pa.ArrowInvalid, OSError) as error:
        raise TonError(f"{file.name} is not a whole Parquet file: {error}") from error
