"""Events that keep Dagster's record true when the project changes and no step says so."""

import dagster as dg

from ton_assets import previews
from ton_assets.names import WAREHOUSE, asset_key, report_key
from ton_pipeline.project import Project
from ton_pipeline.results.report.freshness import report_status
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.status import is_recorded


def announce_warehouse(project: Project, instance: dg.DagsterInstance) -> None:
    """Shows the warehouse's present figures in the UI."""
    instance.report_runless_asset_event(
        dg.AssetMaterialization(WAREHOUSE, metadata=previews.warehouse_metadata(project))
    )


def clear_failures(inventory: Inventory, instance: dg.DagsterInstance) -> None:
    """Repeats the last materialization of each asset that failed after an edit, once the edit is reverted.

    Dagster draws an asset red until it has a materialization that is newer than the failure.
    """
    plan = inventory.plan
    up_to_date = [asset_key(node) for node in plan.all_nodes() if is_recorded(node, inventory.outputs)]
    up_to_date += [report_key(name) for name in plan.reports if report_status(inventory, name).state == "fresh"]
    for record in instance.get_asset_records(up_to_date) if up_to_date else ():
        entry = record.asset_entry
        made = entry.last_materialization
        if not (made and made.asset_materialization and entry.last_run_id) or made.run_id == entry.last_run_id:
            continue
        run = instance.get_run_by_id(entry.last_run_id)
        if run and run.is_failure:
            instance.report_runless_asset_event(made.asset_materialization)
