"""Builds the warehouse beside the old one and renames it in, so that readers and runs never wait for each other."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from filelock import FileLock

from ton_pipeline.hashing import digest, file_digest
from ton_pipeline.pipeline.outputs import Outputs
from ton_pipeline.pipeline.plan import Node, Plan
from ton_pipeline.project import Project
from ton_pipeline.store.artifacts import Artifact
from ton_pipeline.store.files import read_json, replacing, write_json

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

HERE = Path(__file__).parent
TABLES = {
    "rejects": "rejects",
    "copies": "image_copies",
    "thoughts": "thoughts",
    "steps": "training_steps",
    "rollouts": "rollouts",
    "scores": "predictions",
    "latencies": "latencies",
    "pass_rates": "pass_rates",
    "gains": "gains",
}
"""The table that each stage file goes to."""

# Scores that were stored without their parsed answer.
_FILL_ANSWERS = r"""
UPDATE predictions SET predicted_answer = regexp_extract(completion, '(?s)<(?:answer|action)>\s*(.*?)\s*</a', 1)
WHERE predicted_answer IS NULL AND format_ok
"""

Found = list[tuple[Node, Artifact]]


def is_current(plan: Plan) -> bool:
    return bool(read_json(_stamp_file(plan.project)) == _stamp(plan, _found(plan)))


def publish(plan: Plan) -> str:
    """Makes the warehouse hold the plan's fresh outputs, and no others. Returns a hash of them."""
    project = plan.project
    project.state.mkdir(parents=True, exist_ok=True)
    with FileLock(project.state / "warehouse.lock"):
        found = _found(plan)
        if read_json(_stamp_file(project)) != _stamp(plan, found):
            with replacing(project.warehouse) as draft:
                _write(draft, plan, found)
                # A writer's log belongs to the old file, and would be replayed into the new one.
                if (log := project.warehouse.with_suffix(".duckdb.wal")).exists():
                    log.replace(project.state / "replaced-warehouse.wal")
            write_json(_stamp_file(project), _stamp(plan, found))
    return digest([artifact.content for _, artifact in found])


def _found(plan: Plan) -> Found:
    outputs = Outputs(plan.project)
    return [(node, artifact) for node in plan.all_nodes() if (artifact := outputs.find(node))]


def _stamp_file(project: Project) -> Path:
    return project.state / "warehouse.json"


def _stamp(plan: Plan, found: Found) -> str:
    project, reports = plan.project, {name: report.model_dump() for name, report in plan.reports.items()}
    written = project.warehouse.stat().st_mtime_ns if project.warehouse.exists() else None
    layout = [file_digest(file) for file in sorted([*HERE.glob("*.sql"), HERE / "comments.yaml"])]
    return digest([(node.asset, a.key, a.manifest["created"]) for node, a in found], layout, reports, written)


def _write(file: Path, plan: Plan, found: Found) -> None:
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        db.execute(f"ATTACH {_literal(str(file))} AS warehouse (STORAGE_VERSION 'v1.0.0'); USE warehouse")
        db.execute("BEGIN")
        db.execute((HERE / "tables.sql").read_text())
        _load_examples(db, [(node, artifact) for node, artifact in found if node.stage == "dataset"])
        for node, artifact in found:
            _load(db, plan.project, node, artifact)
        db.execute(_FILL_ANSWERS)
        _insert(db, "experiments", [{"experiment": name, **r.model_dump()} for name, r in plan.reports.items()])
        for script in ("views", "costs", "routing", "dial", "navigation", "paper"):
            db.execute((HERE / f"{script}.sql").read_text())
        _insert(db, "verdicts", list(_verdicts(db, plan)))
        _comment(db)
        db.execute("COMMIT; CHECKPOINT warehouse")


def _literal(value: str | float | None) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "NULL" if value is None else repr(value)


def _parquet(artifact: Artifact, name: str) -> str:
    """DuckDB reads a path as a pattern, and a folder called `a=b` as a column."""
    pattern = "".join(f"[{c}]" if c in "*?[" else c for c in str(artifact.folder / f"{name}.parquet"))
    return f"read_parquet({_literal(pattern)}, hive_partitioning = false) AS {name}_file"


def _load_examples(db: "DuckDBPyConnection", datasets: Found) -> None:
    """One union, because each source adds columns of its own."""
    parts = [
        f"SELECT {_literal(node.experiment)} AS experiment, * "
        f"FROM {_parquet(artifact, 'examples')} JOIN {_parquet(artifact, 'origins')} USING (example_id)"
        for node, artifact in datasets
    ]
    db.execute(f"CREATE OR REPLACE TABLE examples AS {' UNION ALL BY NAME '.join(['SELECT * FROM examples', *parts])}")


def _load(db: "DuckDBPyConnection", project: Project, node: Node, artifact: Artifact) -> None:
    manifest = artifact.manifest
    owner: dict[str, Any] = {"experiment": node.experiment, "arm": node.arm, "seed": node.seed, "stage": node.stage}
    for name, table in TABLES.items():
        if f"{name}.parquet" in manifest["files"]:
            columns = {row[0] for row in db.execute(f"DESCRIBE {table}").fetchall()}
            labels = ", ".join(f"{_literal(value)} AS {key}" for key, value in owner.items() if key in columns)
            timings = f" JOIN {_parquet(artifact, 'timings')} USING (step) ORDER BY step" if name == "steps" else ""
            db.execute(f"INSERT INTO {table} BY NAME SELECT {labels}, * FROM {_parquet(artifact, name)}{timings}")
    lineage = owner | {
        "asset": node.asset,
        "key": artifact.key,
        "folder": artifact.folder.relative_to(project.root).as_posix(),
        "engine": artifact.figures.get("engine"),
        **{name: json.dumps(manifest[name]) for name in ("parameters", "parents", "libraries")},
        **{name: manifest[name] for name in ("seconds", "created")},
    }
    _insert(db, "artifacts", [lineage])


def _insert(db: "DuckDBPyConnection", table: str, records: list[dict[str, Any]]) -> None:
    if records:
        rows = ", ".join(f"({', '.join(map(_literal, record.values()))})" for record in records)
        db.execute(f"INSERT INTO {table} ({', '.join(records[0])}) VALUES {rows}")


def _verdicts(db: "DuckDBPyConnection", plan: Plan) -> Iterator[dict[str, Any]]:
    import numpy as np

    from ton_pipeline.warehouse.verdicts import verdicts

    rows = db.execute((HERE / "by_image.sql").read_text()).fetchall()
    for (experiment, split), ways in groupby(rows, lambda row: row[:2]):
        _, _, arms, modes, hits, asked = zip(*ways, strict=True)
        for way, baseline, figures in verdicts(np.array(hits), np.array(asked[0]), plan.reports[experiment].margin):
            names = {
                "arm": arms[way],
                "mode": modes[way],
                "baseline_arm": arms[baseline],
                "baseline_mode": modes[baseline],
            }
            yield {"experiment": experiment, "split": split, **names, **figures}


def _comment(db: "DuckDBPyConnection") -> None:
    comments = yaml.safe_load((HERE / "comments.yaml").read_bytes())
    tables = db.execute("SELECT table_name, table_type FROM information_schema.tables").fetchall()
    for table, kind in tables:
        db.execute(
            f"COMMENT ON {'VIEW' if kind == 'VIEW' else 'TABLE'} {table} IS {_literal(comments['tables'][table])}"
        )
        for column, *_ in db.execute(f"DESCRIBE {table}").fetchall():
            general = comments["columns"].get(column, "A column of the source.")
            meaning = comments["columns"].get(f"{table}.{column}", general)
            db.execute(f'COMMENT ON COLUMN {table}."{column}" IS {_literal(meaning)}')
