"""Builds the warehouse beside the old one and renames it in, so that readers and runs never wait for each other."""

import functools
from dataclasses import astuple
from pathlib import Path

from ton_pipeline.hashing import digest, file_digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.settings import Report
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.store.files import read_json, replacing, write_json


def is_current(inventory: Inventory) -> bool:
    return bool(read_json(_stamp_file(inventory.plan.project)) == _stamp(inventory))


def rebuild(inventory: Inventory) -> None:
    """The caller holds the warehouse's lock."""
    project = inventory.plan.project
    if is_current(inventory):
        return
    from ton_pipeline.results.warehouse.writing import write  # it loads DuckDB

    reports = _reports(inventory)
    with replacing(project.warehouse) as draft:
        write(draft, inventory, reports)
        # A writer's log belongs to the old file, and would be replayed into the new one.
        if (log := project.warehouse.with_suffix(".duckdb.wal")).exists():
            log.replace(project.state / "replaced-warehouse.wal")
    write_json(_reports_file(project), {name: report.model_dump() for name, report in reports.items()})
    write_json(_stamp_file(project), _stamp(inventory))


def _reports(inventory: Inventory) -> dict[str, Report]:
    """An experiment whose file is broken keeps the `report` keys that it was last published with."""
    known = read_json(_reports_file(inventory.plan.project), {})
    shown = {entry.owner.experiment for entry in inventory.entries if entry.owner and entry.latest}
    return {name: Report(**known.get(name, {})) for name in sorted(shown)} | inventory.plan.reports


def _stamp(inventory: Inventory) -> str:
    plan, warehouse = inventory.plan, inventory.plan.project.warehouse
    entries = [
        (e.owner and astuple(e.owner), e.artifact.key, e.artifact.manifest["created"], e.stale_reason, e.latest)
        for e in inventory.entries
    ]
    tables = [(table.name, list(table.columns)) for stage in plan.stages.values() for table in stage.tables]
    reports = {name: report.model_dump() for name, report in plan.reports.items()}
    written = warehouse.stat().st_mtime_ns if warehouse.exists() else None
    return digest(entries, inventory.out_of_date, tables, _layout(), reports, written)


@functools.cache
def _layout() -> list[str]:
    return [file_digest(file) for file in sorted(Path(__file__).parent.glob("*.*"))]


def _stamp_file(project: Project) -> Path:
    return project.state / "warehouse.json"


def _reports_file(project: Project) -> Path:
    return project.state / "report-keys.json"
