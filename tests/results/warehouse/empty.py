import duckdb

from ton_pipeline.results.warehouse.loading import load, run_scripts, tables_of
from ton_pipeline.stages import STAGES


def empty_tables():
    """Each example's group is its image."""
    db = duckdb.connect()
    for name, table in tables_of(STAGES).items():
        load(db, name, table, table.labels, [])
    run_scripts(db, "tables")
    db.execute("DROP TABLE example_groups")
    db.execute("CREATE VIEW example_groups AS SELECT experiment, example_id, image_hash AS group_id FROM examples")
    return db
