"""The steps of unfinished training, laid over the warehouse's tables for one connection."""

from duckdb import DuckDBPyConnection

from ton_pipeline.project import Project
from ton_pipeline.results.warehouse.loading import insert, load
from ton_pipeline.runtime.store.tables import literal
from ton_pipeline.training import live


def add_unfinished(db: DuckDBPyConnection, project: Project) -> None:
    """A temporary table hides the stored one of its name, and a read-only connection may make one."""
    stages = live.read(project)
    stored = {name for (name,) in db.execute("SHOW TABLES").fetchall()}
    for table in live.TABLES.values() if stages else ():
        load(db, "unfinished", table, table.labels, [], temporary=True)
        if table.name in stored:
            db.execute(f"INSERT INTO unfinished BY NAME FROM {table.name}")
        for labels, rows in stages.items():
            own = f"({', '.join(table.labels)}) = ({', '.join(map(literal, labels))})"
            db.execute(f"DELETE FROM unfinished WHERE {own}")
            insert(db, "unfinished", rows[table])
        db.execute(f"ALTER TABLE unfinished RENAME TO {table.name}")
