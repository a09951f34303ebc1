"""Rebuilds the warehouse from the store, and marks the reports that are out of date."""

from filelock import FileLock

from ton_pipeline.project import Project
from ton_pipeline.results.report.freshness import mark_reports
from ton_pipeline.results.warehouse.build import rebuild
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.stages import STAGES
from ton_pipeline.training import live


def publish(project: Project) -> Inventory:
    """It plans afresh, because a file may have been edited during a run. Returns the outputs that it went by."""
    project.state.mkdir(parents=True, exist_ok=True)
    with FileLock(project.state / "warehouse.lock"):
        inventory = Inventory(plan_project(project, STAGES))
        rebuild(inventory)
        mark_reports(inventory)
        outputs, training = inventory.outputs, (node for node in inventory.plan.all_nodes() if node.stage.trains)
        live.keep_only(project, {outputs.key(node) for node in training if not outputs.find(node)})
    return inventory
