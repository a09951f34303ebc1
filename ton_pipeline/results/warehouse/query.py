"""Read-only SQL on the warehouse."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from ton_pipeline.errors import TonError
from ton_pipeline.project import Project


@dataclass(frozen=True)
class Result:
    columns: list[str]
    rows: list[tuple[Any, ...]]

    def records(self) -> list[dict[str, Any]]:
        """A column name that repeats, as after a join, gets a number."""
        names = [f"{name}_{n}" if (n := self.columns[:i].count(name)) else name for i, name in enumerate(self.columns)]
        return [dict(zip(names, row, strict=True)) for row in self.rows]


def query(project: Project, sql: str, parameters: dict[str, Any] | None = None, *, unfinished: bool = False) -> Result:
    with executed(project, sql, parameters, unfinished=unfinished) as cursor:
        return Result([column[0] for column in cursor.description], cursor.fetchall())


@contextmanager
def executed(
    project: Project, sql: str, parameters: dict[str, Any] | None, *, unfinished: bool = False
) -> Iterator[duckdb.DuckDBPyConnection]:
    """`unfinished` adds the steps of training that is under way, or that was interrupted."""
    training = unfinished and any(project.live("").parent.glob("*.jsonl"))
    built, absent = project.warehouse.exists(), f"There is no {project.warehouse} yet. `ton run EXPERIMENT` builds it."
    if not built and not training:
        raise TonError(absent)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            db = _connect(project.warehouse if built else None)
        except duckdb.IOException:  # someone has it open for writing, which locks out even readers
            try:
                db = _connect(Path(shutil.copy(project.warehouse, scratch)))
            except duckdb.IOException as error:
                raise TonError(f"{project.warehouse} is damaged. `ton run EXPERIMENT` builds it again.") from error
        with db:
            if training:
                from ton_pipeline.results.warehouse.unfinished import add_unfinished  # it loads the stages

                add_unfinished(db, project)
            try:
                cursor = db.execute(sql, parameters) if parameters else db.execute(sql)
                if cursor is None:
                    raise TonError('The query is empty. Try "select * from skip_stats".')
                yield cursor
            except duckdb.Error as error:
                raise TonError(
                    str(error) if built else f"{error}\n{absent} Until then, only the steps are there."
                ) from error


def rows_of(project: Project, table: str, values: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows that have these values in these columns."""
    conditions = " AND ".join(f'"{column}" = ${column}' for column in values)
    return query(project, f"FROM {table} WHERE {conditions} ORDER BY ALL", values).records()


def _connect(file: Path | None) -> duckdb.DuckDBPyConnection:
    return duckdb.connect(file or ":memory:", read_only=bool(file), config={"autoinstall_known_extensions": False})
