"""Writes a warehouse file."""

from pathlib import Path

import duckdb
import yaml
from duckdb import DuckDBPyConnection

from ton_pipeline.data.schema import EXAMPLES
from ton_pipeline.results.warehouse.agreement import add_agreement
from ton_pipeline.results.warehouse.comparisons import comparisons
from ton_pipeline.results.warehouse.history import add_history
from ton_pipeline.results.warehouse.loading import artifact_row, holds, insert, load, max_loss, run_scripts, tables_of
from ton_pipeline.runtime.experiment.settings import Report
from ton_pipeline.runtime.inventory import Entry, Inventory
from ton_pipeline.runtime.stage import Stages
from ton_pipeline.runtime.store.tables import Record, literal
from ton_pipeline.stages.scores import SCORES

HERE = Path(__file__).parent


def write(file: Path, inventory: Inventory, reports: dict[str, Report]) -> None:
    plan = inventory.plan
    latest = [(artifact_row(plan.project, entry), entry) for entry in inventory.entries if entry.latest]
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        db.execute(f"ATTACH {literal(str(file))} AS warehouse (STORAGE_VERSION 'v1.0.0'); USE warehouse")
        db.execute("BEGIN")
        for name, table in tables_of(plan.stages).items():
            load(db, name, table, table.labels, [(row, entry.artifact) for row, entry in latest if holds(entry, table)])
        run_scripts(db, "tables", "held_out", "views", "costs", "baseline", "routing", "dial", "navigation", "paper")
        insert(db, "artifacts", [row for row, _ in latest])
        insert(db, "experiments", [_experiment_row(name, report) for name, report in reports.items()])
        insert(db, "out_of_date", [{"experiment": e, "stale_reason": why} for e, why in inventory.out_of_date.items()])
        insert(db, "arms", _arm_rows([entry for _, entry in latest]))
        add_agreement(db)
        insert(db, "verdicts", list(comparisons(db, reports)))
        _comment(db, plan.stages)
        add_history(db, inventory)
        db.execute("COMMIT; CHECKPOINT warehouse")


def _experiment_row(name: str, report: Report) -> Record:
    return {"experiment": name, **report.model_dump(), "baseline": report.baseline or None}


def _arm_rows(entries: list[Entry]) -> list[Record]:
    losses = {
        (entry.owner.experiment, entry.owner.arm): max_loss(entry)
        for entry in entries
        if entry.owner and SCORES in entry.stage.tables
    }
    return [{"experiment": experiment, "arm": arm, "max_loss": loss} for (experiment, arm), loss in losses.items()]


def _comment(db: DuckDBPyConnection, stages: Stages) -> None:
    comments = yaml.load((HERE / "comments.yaml").read_bytes(), yaml.CSafeLoader)
    meanings = comments["tables"] | {name: table.description for name, table in tables_of(stages).items()}
    statements = [
        f"COMMENT ON {'VIEW' if kind == 'VIEW' else 'TABLE'} {table} IS {literal(meanings[table])}"
        for table, kind in db.execute("SELECT table_name, table_type FROM information_schema.tables").fetchall()
    ]
    for table, column in db.execute(
        "SELECT table_name, column_name FROM duckdb_columns() WHERE NOT internal"
    ).fetchall():
        meaning = comments["columns"].get(f"{table}.{column}") or comments["columns"].get(column)
        if table == EXAMPLES.name and column not in (*EXAMPLES.labels, *EXAMPLES.columns, *EXAMPLES.added):
            meaning = "A column of the source."
        statements.append(f'COMMENT ON COLUMN {table}."{column}" IS {literal(meaning)}')
    db.execute(";".join(statements))
