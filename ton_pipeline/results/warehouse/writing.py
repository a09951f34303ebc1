"""Writes a warehouse file."""

from collections.abc import Iterator
from itertools import groupby, permutations
from pathlib import Path

import duckdb
import numpy as np
import yaml
from duckdb import DuckDBPyConnection

from ton_pipeline.data.schema import EXAMPLES
from ton_pipeline.results.warehouse.history import add_history
from ton_pipeline.results.warehouse.loading import artifact_row, holds, insert, load, run_scripts, tables_of
from ton_pipeline.results.warehouse.verdicts import judged_mode, verdicts
from ton_pipeline.runtime.experiment.settings import Report
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.stage import Stages
from ton_pipeline.runtime.store.tables import Record, literal

HERE = Path(__file__).parent
ALL_PAIRS = 40
"""Up to this many arms and modes, each pair has a verdict. Beyond, the pairs would outgrow the predictions."""


def write(file: Path, inventory: Inventory, reports: dict[str, Report]) -> None:
    plan = inventory.plan
    latest = [(artifact_row(plan.project, entry), entry) for entry in inventory.entries if entry.latest]
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        db.execute(f"ATTACH {literal(str(file))} AS warehouse (STORAGE_VERSION 'v1.0.0'); USE warehouse")
        db.execute("BEGIN")
        for name, table in tables_of(plan.stages).items():
            load(db, name, table, table.labels, [(row, entry.artifact) for row, entry in latest if holds(entry, table)])
        run_scripts(db, "tables", "views", "costs", "baseline", "routing", "dial", "navigation", "paper")
        insert(db, "artifacts", [row for row, _ in latest])
        insert(db, "experiments", [_experiment_row(name, report) for name, report in reports.items()])
        insert(db, "out_of_date", [{"experiment": e, "stale_reason": why} for e, why in inventory.out_of_date.items()])
        insert(db, "verdicts", list(_verdicts(db, reports)))
        _comment(db, plan.stages)
        add_history(db, inventory)
        db.execute("COMMIT; CHECKPOINT warehouse")


def _experiment_row(name: str, report: Report) -> Record:
    return {"experiment": name, **report.model_dump(), "baseline": report.baseline or None}


def _verdicts(db: DuckDBPyConnection, reports: dict[str, Report]) -> Iterator[Record]:
    """Compares the arms and modes of each split in pairs."""
    rows = db.execute((HERE / "by_group.sql").read_text(encoding="utf-8")).fetchall()
    for (experiment, split), results in groupby(rows, lambda row: row[:2]):
        _, _, arms, modes, hits, asked = zip(*results, strict=True)
        report = reports[experiment]
        pairs = [
            (own, other)
            for own, other in permutations(range(len(arms)), 2)
            if len(arms) <= ALL_PAIRS or arms[other] in (arms[own], report.arm, report.baseline)
        ]
        judged_modes = [mode for arm, mode in zip(arms, modes, strict=True) if arm == report.arm]
        headline = (report.arm, judged_mode(judged_modes), report.baseline, "auto")
        found = verdicts(np.array(hits), np.array(asked[0]), report.margin, pairs)
        for (own, other), verdict in zip(pairs, found, strict=True):
            names = {"arm": arms[own], "mode": modes[own], "baseline_arm": arms[other], "baseline_mode": modes[other]}
            is_headline = tuple(names.values()) == headline and arms[own] != arms[other]
            yield {"experiment": experiment, "split": split, **names, **verdict, "is_headline": is_headline}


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
