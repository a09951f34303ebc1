"""Whether two outputs hold the same data, although their bytes may differ."""

import filecmp
from collections.abc import Collection
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def same_data(one: Path, other: Path, incidental: Collection[str]) -> bool:
    """Tables are compared by their rows, so a newer Parquet writer or a new, empty column makes no difference."""
    names = _files(one, incidental)
    return names == _files(other, incidental) and all(_same_file(one / name, other / name) for name in names)


def _files(folder: Path, incidental: Collection[str]) -> set[str]:
    names = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}
    return names - {"manifest.json", *incidental}


def _same_file(one: Path, other: Path) -> bool:
    if one.suffix != ".parquet":
        return filecmp.cmp(one, other, shallow=False)
    first, second = pq.ParquetFile(one).read(), pq.ParquetFile(other).read()
    return len(first) == len(second) and _filled_columns(first) == _filled_columns(second)


def _filled_columns(table: pa.Table) -> dict[str, list[object]]:
    columns = table.to_pydict()
    return {name: values for name, values in columns.items() if any(value not in (None, []) for value in values)}
