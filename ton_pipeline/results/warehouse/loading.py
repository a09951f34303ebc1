"""Stored outputs as tables of DuckDB."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
from duckdb import DuckDBPyConnection

from ton_pipeline.choosing.settings import Choice
from ton_pipeline.project import Project
from ton_pipeline.runtime.inventory import Entry
from ton_pipeline.runtime.stage import Stages
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.tables import FLAG, INT, REAL, TEXT, Record, Table, literal

TYPES = {TEXT: "TEXT", INT: "INTEGER", REAL: "DOUBLE", FLAG: "BOOLEAN", pa.list_(TEXT): "TEXT[]"}
TOGETHER = 200
"""Outputs in one statement. DuckDB limits how deep one may be."""


def tables_of(stages: Stages) -> dict[str, Table]:
    return {table.name: table for stage in stages.values() for table in stage.tables if table.name}


def script(name: str) -> str:
    return Path(__file__).with_name(f"{name}.sql").read_text(encoding="utf-8")


def run_scripts(db: DuckDBPyConnection, *names: str) -> None:
    for name in names:
        db.execute(script(name))


def holds(entry: Entry, table: Table) -> bool:
    return table in entry.stage.tables and bool(table.select or table.file_name in entry.artifact.manifest["files"])


def load(
    db: DuckDBPyConnection,
    name: str,
    table: Table,
    labels: Sequence[str],
    outputs: list[tuple[Record, Artifact]],
    *,
    temporary: bool = False,
) -> list[str]:
    """Makes one table of all the outputs' rows, each led by its output's values of `labels`. Returns its columns."""
    columns = {label: "INTEGER" if label == "seed" else "TEXT" for label in labels}
    columns |= {column: TYPES[kind] for column, kind in {**table.columns, **table.added}.items()}
    selects = [
        f"SELECT {', '.join(f'{literal(values[label])} AS {label}' for label in labels)}, * "
        f"FROM ({table.select(artifact) if table.select else f'FROM {table.scan(artifact)}'})"
        for values, artifact in outputs
    ]
    if table.own_columns and selects:
        found = db.execute(f"DESCRIBE {' UNION ALL BY NAME '.join(selects)}").fetchall()
        columns |= {column: kind for column, kind, *_ in found if column not in columns}
    declared = ", ".join(f'"{column}" {kind}' for column, kind in columns.items())
    db.execute(f"CREATE {'TEMP ' if temporary else ''}TABLE {name} ({declared})")
    for start in range(0, len(selects), TOGETHER):
        db.execute(f"INSERT INTO {name} BY NAME {' UNION ALL BY NAME '.join(selects[start : start + TOGETHER])}")
    return list(columns)


def insert(db: DuckDBPyConnection, table: str, records: Sequence[Record]) -> None:
    if records:
        rows = ", ".join(f"({', '.join(map(literal, record.values()))})" for record in records)
        db.execute(f"INSERT INTO {table} ({', '.join(records[0])}) VALUES {rows}")


def max_loss(entry: Entry) -> float:
    """The `choice.max_loss` that an output was made under, or the key's default."""
    return float((entry.parameters.get("choice") or {}).get("max_loss", Choice().max_loss))


def artifact_row(project: Project, entry: Entry) -> Record:
    artifact, manifest = entry.artifact, entry.artifact.manifest
    return {
        **{name: getattr(entry.owner, name, None) for name in ("experiment", "arm", "seed", "asset")},
        "stage": artifact.stage,
        "key": artifact.key,
        "folder": artifact.folder.relative_to(project.root).as_posix(),
        "engine": artifact.metrics.get("engine"),
        **{name: json.dumps(manifest[name]) for name in ("parameters", "parents", "libraries")},
        **{name: manifest[name] for name in ("seconds", "created")},
    }
