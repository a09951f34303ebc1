"""The Parquet tables that stages write. Their columns are the store's format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ton_pipeline.runtime.store.artifacts import Artifact

Record = dict[str, Any]
Columns = Mapping[str, pa.DataType]
TEXT, INT, REAL, FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()


@dataclass(frozen=True, eq=False)
class Table:
    file: str
    columns: Columns
    incidental: bool = False
    """It stays out of the output's content hash, because no later stage depends on it."""
    name: str | None = None
    """Its name in the warehouse. Without one it stays out, and the fields below mean nothing."""
    description: str = ""
    labels: Sequence[str] = ("experiment", "arm", "seed")
    """The columns that say whose rows these are. `stage` is another."""
    select: Callable[[Artifact], str] | None = None
    """The query of an output's rows, where they are not just the file's."""
    added: Columns = field(default_factory=dict)
    """The further columns that `select` gives."""
    own_columns: bool = False
    """An output may have more columns, which the warehouse keeps."""

    @property
    def file_name(self) -> str:
        return f"{self.file}.parquet"

    def arrow(self, records: Sequence[Record]) -> pa.Table:
        return pa.Table.from_pylist(list(records), schema=pa.schema(self.columns))

    def write(self, folder: Path, records: Sequence[Record] | pa.Table) -> None:
        pq.write_table(records if isinstance(records, pa.Table) else self.arrow(records), folder / self.file_name)

    def open(self, artifact: Artifact) -> pq.ParquetFile:
        return pq.ParquetFile(artifact.folder / self.file_name)

    def read(self, artifact: Artifact) -> list[Record]:
        records: list[Record] = self.open(artifact).read().to_pylist()
        return records

    def scan(self, artifact: Artifact) -> str:
        """The file in SQL. DuckDB reads a path as a pattern, and a folder called `a=b` as a column."""
        pattern = "".join(f"[{c}]" if c in "*?[" else c for c in str(artifact.folder / self.file_name))
        return f"read_parquet({literal(pattern)}, hive_partitioning = false) AS {self.file}_file"


def literal(value: str | float | None) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''").replace("\0", "") + "'"
    return "NULL" if value is None else repr(value)
