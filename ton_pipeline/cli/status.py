"""`ton status`."""

import json
from dataclasses import asdict

from rich.console import Console
from rich.text import Text

from ton_pipeline.cli.selection import experiment_name, nodes_of
from ton_pipeline.errors import TonError
from ton_pipeline.pipeline.outputs import Outputs
from ton_pipeline.pipeline.plan import plan_project
from ton_pipeline.pipeline.status import Status, status_of
from ton_pipeline.project import Project
from ton_pipeline.report.freshness import report_status
from ton_pipeline.warehouse.build import is_current

COLORS = {"fresh": "green", "stale": "yellow", "missing": "dim"}


def show_status(project: Project, experiment: str | None, *, as_json: bool) -> None:
    plan, outputs = plan_project(project), Outputs(project)
    nodes = nodes_of(plan, experiment_name(experiment)) if experiment else plan.all_nodes()
    statuses = [status_of(node, outputs) for node in nodes]
    if not project.warehouse.exists():
        statuses.append(Status("warehouse", "missing", "it has not been built"))
    elif any(status.state != "fresh" for status in statuses):
        statuses.append(Status("warehouse", "stale", "some of its inputs are not fresh"))
    else:
        statuses.append(
            Status("warehouse", "fresh") if is_current(plan) else Status("warehouse", "stale", "its inputs changed")
        )
    statuses += [report_status(plan, name) for name in dict.fromkeys(node.experiment for node in nodes)]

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
