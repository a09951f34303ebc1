"""The schema `history`: the rows of every output in the store, current or not.

The views compute within an experiment. So in the internal schema `stored` each output counts as an experiment of its
own, with its rows and its ancestors', and the same scripts make the same views there.

`examples` has the user's own columns, which may have any name that does not start with `_`. So every column that is
named beside them is qualified by its table.
"""

import json

from duckdb import DuckDBPyConnection

from ton_pipeline.results.warehouse.loading import artifact_row, holds, insert, load, max_loss, run_scripts, tables_of
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.store.tables import literal
from ton_pipeline.stages.scores import SCORES

VIEWS = (
    "skip_stats held_out_predictions final_predictions arm_stats mode_outcomes leaks routing_stats slice_stats "
    "dial thresholds navigation_steps navigation_stats"
)
ADDED = {
    "output_key": "o.key",
    "is_current": "o.is_current",
    "stale_reason": "o.stale_reason",
    "parameters": "o.all_parameters",
    "created": "o.created",
}
_SCHEMAS = """
CREATE SCHEMA history;
CREATE TABLE stored.outputs AS
SELECT *, NULL::BOOLEAN AS is_current, NULL::TEXT AS stale_reason, NULL::JSON AS all_parameters, NULL::TEXT AS id,
    NULL::DOUBLE AS max_loss
FROM main.artifacts LIMIT 0;
CREATE TABLE stored.lineage (id TEXT, ancestor TEXT);
CREATE VIEW stored.experiments AS
SELECT o.id AS experiment, e.* EXCLUDE (experiment) FROM main.experiments e JOIN outputs o USING (experiment);
CREATE VIEW stored.arms AS SELECT id AS experiment, arm, max_loss FROM outputs;
CREATE VIEW stored.baseline_stats AS
SELECT o.id AS experiment, b.* EXCLUDE (experiment) FROM main.baseline_stats b JOIN outputs o USING (experiment)
WHERE o.is_current;
CREATE VIEW history.artifacts AS SELECT * EXCLUDE (all_parameters, id, max_loss) FROM stored.outputs;
"""
_CURRENT_PREDICTION = """
LEFT JOIN main.predictions c ON o.is_current AND c.experiment = o.experiment AND c.arm = o.arm AND c.seed = o.seed
    AND c."checkpoint" = r."checkpoint" AND c.mode = r.mode AND c.example_id = r.example_id
"""
"""Only a current output has a baseline to agree with."""


def add_history(db: DuckDBPyConnection, inventory: Inventory) -> None:
    db.execute("CREATE SCHEMA stored; USE warehouse.stored")
    db.execute(_SCHEMAS)
    _list_outputs(db, inventory)
    tables = tables_of(inventory.plan.stages)
    added = ", ".join(f'{source} AS "{name}"' for name, source in ADDED.items())
    for name, table in tables.items():
        outputs = {entry.artifact.key: entry.artifact for entry in inventory.entries if holds(entry, table)}
        keyed = [({"_key": key}, artifact) for key, artifact in outputs.items()]
        _, *columns = load(db, f"{name}_rows", table, ["_key"], keyed)
        labels = "".join(f"o.{label}, " for label in table.labels[1:])
        renamed = ", ".join(f'r."{column}" AS "{_beside_added(column, columns)}"' for column in columns)
        agrees, current = (", c.agrees", _CURRENT_PREDICTION) if table is SCORES else ("", "")
        db.execute(
            f"CREATE VIEW {name} AS SELECT o.id AS experiment, {labels} r.* EXCLUDE (_key) {agrees} "
            f"FROM {name}_rows r JOIN lineage l ON l.ancestor = r._key JOIN outputs o ON o.id = l.id {current};"
            f"CREATE VIEW history.{name} AS SELECT o.experiment, {labels} {renamed} {agrees}, {added} "
            f"FROM stored.{name}_rows r JOIN stored.outputs o ON o.key = r._key {current}"
        )
    run_scripts(db, "held_out", "views", "costs", "routing", "dial", "navigation")
    for name in VIEWS.split():
        db.execute(
            f"CREATE VIEW history.{name} AS SELECT o.experiment, v.* EXCLUDE (experiment), {added} "
            f"FROM stored.{name} v JOIN stored.outputs o ON o.id = v.experiment"
        )
    for name in [*tables, *VIEWS.split(), "artifacts"]:
        db.execute(f"COMMENT ON VIEW history.{name} IS {literal(f'{name}, for every output in the store.')}")
    db.execute("USE warehouse.main")


def _beside_added(column: str, columns: list[str]) -> str:
    """A user's column that is named like an added one gets the prefix `source_`, as in the table `examples`."""
    name = column
    while name in ADDED or (name != column and name in columns):
        name = f"source_{name}"
    return name


def _list_outputs(db: DuckDBPyConnection, inventory: Inventory) -> None:
    outputs, lineage = [], []
    for number, entry in enumerate(inventory.entries):
        state = {"is_current": entry.stale_reason is None, "stale_reason": entry.stale_reason}
        made = {"all_parameters": json.dumps(entry.parameters), "id": str(number), "max_loss": max_loss(entry)}
        outputs.append(artifact_row(inventory.plan.project, entry) | state | made)
        lineage += [{"id": str(number), "ancestor": each.key} for each in entry.lineage]
    insert(db, "outputs", outputs)
    insert(db, "lineage", lineage)
