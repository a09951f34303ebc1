"""The live log of a running training stage, which SQL reads. It is append-only, so a reader never blocks it."""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from ton_pipeline.project import Project
from ton_pipeline.runtime.store.files import replacing
from ton_pipeline.runtime.store.tables import Record, Table
from ton_pipeline.training.tables import STEPS, VALIDATIONS

if TYPE_CHECKING:  # the warehouse reads these files, and must not load torch
    from ton_pipeline.training.run import TrainingRun

TABLES = {table.file: table for table in (STEPS, VALIDATIONS)}
Rows = dict[Table, list[Record]]


def start(run: "TrainingRun", records: dict[str, list[Record]]) -> None:
    """With the rows of the checkpoint, so that those of a killed run's later steps are not there twice."""
    lines = (_line(run, table, record) for name, table in TABLES.items() for record in records[name])
    with replacing(run.project.live(run.key)) as draft:
        draft.write_text("".join(lines), encoding="utf-8")


def add(run: "TrainingRun", table: Table, record: Record) -> None:
    with run.project.live(run.key).open("a", encoding="utf-8") as file:
        file.write(_line(run, table, record))


def read(project: Project) -> dict[tuple[str, ...], Rows]:
    """The rows of each unfinished stage, by its labels. Of two runs of one stage, the later counts."""
    files = []
    for file in _files(project):
        with contextlib.suppress(FileNotFoundError):  # its run has just ended
            files.append((file.stat().st_mtime_ns, file.read_bytes()))
    stages: dict[tuple[str, ...], Rows] = {}
    for _, content in sorted(files):
        rows: Rows = {table: [] for table in TABLES.values()}
        for line in content.split(b"\n")[:-1]:  # the last one is empty, or half written
            with contextlib.suppress(ValueError):  # a lost machine can leave a line of zeros
                name, record = json.loads(line)
                rows[TABLES[name]].append(record)
                stages[tuple(record[label] for label in STEPS.labels)] = rows
    return stages


def keep_only(project: Project, keys: Collection[str | None]) -> None:
    for file in _files(project):
        if file.stem not in keys:
            file.unlink(missing_ok=True)


def _line(run: "TrainingRun", table: Table, record: Record) -> str:
    experiment, arm, *_ = run.asset.split("/")
    labels = {"experiment": experiment, "arm": arm, "seed": run.seed, "stage": run.stage}
    return json.dumps([table.file, labels | {name: record.get(name) for name in (*table.columns, *table.added)}]) + "\n"


def _files(project: Project) -> list[Path]:
    return list(project.live("").parent.glob("[!.]*.jsonl"))
