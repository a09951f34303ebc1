"""`ton report` and `ton export`."""

import contextlib
import os
from pathlib import Path

from ton_pipeline import machine
from ton_pipeline.cli.printing import printable
from ton_pipeline.cli.selection import experiment_name, nodes_of, select
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.project import Project
from ton_pipeline.results.publishing import publish
from ton_pipeline.results.report.advice import advice
from ton_pipeline.results.report.findings import findings
from ton_pipeline.results.report.freshness import mark_reports
from ton_pipeline.results.report.provenance import kept_steps
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.plan import Node, Plan
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.stages import STAGES
from ton_pipeline.stages.baseline import with_pinned_baseline


def show_report(project: Project, experiment: str) -> None:
    from ton_pipeline.results.report.page import write_report

    plan = _plan(project, experiment)
    mark_reports(Inventory(plan))
    names = dict.fromkeys(node.experiment for node in _nodes(plan, experiment))
    for name in names:
        print(f"Wrote {write_report(project, name)}")


def export_arm(
    project: Project, experiment: str, folder: Path, arm: str | None, seed: int | None, *, adapter: bool = False
) -> None:
    plan = _plan(project, experiment)
    nodes = _nodes(plan, experiment)
    if len(parts := {node.experiment for node in nodes}) > 1:
        raise TonError(f"`{experiment}` has parts. {suggest('', parts)}")
    arm = arm or plan.reports[nodes[0].experiment].arm
    runs = {node.seed: node for node in select(nodes, None, [str(arm)]) if node.stage.name == "scores"}
    if seed is not None and seed not in runs:
        raise TonError(f"--seed: the arm `{arm}` has no seed {seed}. {suggest('', map(str, runs))}")
    scores = runs[seed] if seed is not None else next(iter(runs.values()))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TonError(f"{folder} exists already. Name a new folder, or an empty one.")
    os.environ.update(machine.QUIET)
    from ton_pipeline.serving.export import export

    run = export(inventory := publish(project), scores, folder.resolve(), adapter=adapter)
    for line in kept_steps(run.stages):
        print(line)
    if run.stale_reason:
        print(f"This is the model as it was last trained. It is out of date: {printable(run.stale_reason)}.")
    else:
        found = findings(inventory, scores.experiment, arm)
        print(found.why_no_verdict if found.no_verdict else f"{advice(found).headline}.")
    print(f"Wrote {folder}. `ton predict` and `ton serve` take it, and its README.md says how else to load it.")


def _plan(project: Project, written: str) -> Plan:
    """With the baseline that a run would take. What is stored can be read even where the model cannot be reached."""
    plan, name = plan_project(project, STAGES), experiment_name(written)
    if (file := plan.file_of(name) or name) in plan.nodes:
        with contextlib.suppress(TonError):
            return with_pinned_baseline(plan, file)
    return plan


def _nodes(plan: Plan, written: str) -> list[Node]:
    """Of a file, or of one of its parts."""
    name = experiment_name(written)
    return [node for node in plan.all_nodes() if node.experiment == name] or nodes_of(plan, name)
