"""`ton status`."""

import contextlib
import json
from dataclasses import asdict

from rich.console import Console
from rich.text import Text

from ton_pipeline.cli.selection import experiment_name, nodes_of
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.results.report.freshness import mark_reports, report_status
from ton_pipeline.results.warehouse.build import is_current
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.plan import Plan
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.runtime.status import Status, status_of
from ton_pipeline.stages import STAGES

COLORS = {"fresh": "green", "stale": "yellow", "missing": "dim"}


def statuses_of(plan: Plan, experiment: str | None) -> list[Status]:
    project, inventory = plan.project, Inventory(plan)
    with contextlib.suppress(OSError):  # the project may be read-only
        mark_reports(inventory)
    nodes = nodes_of(plan, experiment_name(experiment)) if experiment else plan.all_nodes()
    statuses = [status_of(node, inventory.outputs) for node in nodes]
    if not project.warehouse.exists():
        statuses.append(Status("warehouse", "missing", "it has not been built"))
    else:
        statuses.append(
            Status("warehouse", "fresh")
            if is_current(inventory)
            else Status("warehouse", "stale", "its inputs changed")
        )
    return statuses + [report_status(inventory, name) for name in dict.fromkeys(node.experiment for node in nodes)]


def show_status(project: Project, experiment: str | None, *, as_json: bool) -> None:
    statuses = statuses_of(plan := plan_project(project, STAGES), experiment)
    if as_json:
        print(json.dumps([asdict(status) for status in statuses]))
    else:
        width, console = max(len(status.asset) for status in statuses), Console(soft_wrap=True)
        for status in statuses:
            console.print(
                Text.assemble(f"{status.asset:{width}}  ", (f"{status.state:9}", COLORS[status.state]), status.reason)
            )
    if plan.broken and not experiment:
        raise TonError("\n".join(plan.broken.values()))
