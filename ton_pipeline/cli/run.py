"""`ton run`."""

from pathlib import Path

from ton_assets.forkserver import start_forkserver
from ton_pipeline.capacity.preflight import preflight
from ton_pipeline.cli.dataset_summary import understood
from ton_pipeline.cli.json_schema import attach_schema
from ton_pipeline.cli.printing import print_table
from ton_pipeline.cli.progress import Display
from ton_pipeline.cli.selection import experiment_name, nodes_of, select
from ton_pipeline.cli.summary import summary
from ton_pipeline.cli.trackers import fill_trackers
from ton_pipeline.importing import import_for_good
from ton_pipeline.project import Project, recipes
from ton_pipeline.results.publishing import publish
from ton_pipeline.results.report.freshness import mark_reports, report_status
from ton_pipeline.results.warehouse.build import is_current
from ton_pipeline.results.warehouse.query import Result, query
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.runtime.status import is_recorded
from ton_pipeline.stages import STAGES
from ton_pipeline.stages.baseline import with_pinned_baseline
from ton_pipeline.stages.predictions import PredictionsParams


def run_experiment(project: Project, experiment: str, until: str | None, arms: list[str], *, trial: bool) -> None:
    name, display = experiment_name(experiment), Display()
    if name not in project.own_experiments() and name in recipes():
        attach_schema(file := project.init(name))
        display.console.print(f"Wrote {file}", markup=False, highlight=False)
    plan = plan_project(project, STAGES)
    if name in plan.nodes and until != "dataset":
        plan = with_pinned_baseline(plan, name)
    inventory = Inventory(plan)
    nodes, outputs = select(nodes_of(plan, name), until, arms), inventory.outputs
    for other in plan.broken.values():
        display.warn(other)
    for warning in preflight(project, (node for node in nodes if trial or not outputs.find(node))):
        display.warn(warning)
    if trial:
        start_forkserver(project)
        from ton_pipeline.cli.trial import run_trial

        return run_trial(plan, nodes, display)
    datasets = {node.asset: node for node in nodes if not node.parents}

    def explain(asset: str) -> None:
        if (node := datasets.pop(asset, None)) and (found := Outputs(project).find(node)):
            later = (each.params for each in plan.nodes_of(node.experiment))
            display.say(understood(project, found, next(p for p in later if isinstance(p, PredictionsParams))))

    display.after = explain
    computed = [node for node in nodes if not outputs.find(node)]
    has_history = (project.state / "dagster").exists()
    if pending := [node for node in nodes if not (has_history and is_recorded(node, outputs))]:
        start_forkserver(project)
        import_for_good(["ton_assets.launch"])
        from ton_assets.launch import launch

        with display:
            launch(plan, pending, display)
    else:
        display.console.print("Nothing is stale.")
    if pending or not is_current(inventory):
        inventory = publish(project)
    for asset in list(datasets) if until == "dataset" else ():
        explain(asset)
    for line in fill_trackers(inventory.outputs, nodes, computed):
        display.console.print(line, markup=False, highlight=False)
    print_table(_results(project, nodes))
    mark_reports(inventory)
    for scored in dict.fromkeys(node.experiment for node in nodes if node.stage.name == "scores"):
        if scored not in inventory.plan.reports or report_status(inventory, scored).state != "fresh":
            from ton_pipeline.results.report.page import write_report

            write_report(project, scored)
        display.console.print(f"Report: {project.report(scored)}", markup=False, highlight=False, soft_wrap=True)
        print("", *summary(inventory, scored), sep="\n", flush=True)


def _results(project: Project, nodes: list[Node]) -> Result:
    """The skip statistics, or the dataset's splits after a run that stops short of them."""
    scored = [node for node in nodes if node.stage.name == "scores"]
    file = Path(__file__).with_name("results.sql" if scored else "splits.sql")
    result = query(project, file.read_text(encoding="utf-8"))
    wanted = {(node.experiment, node.arm) for node in scored} or {(node.experiment, None) for node in nodes}
    records = [record for record in result.records() if (record["experiment"], record.get("arm")) in wanted]
    constant = {name for name in ("experiment", "seed") if len({record.get(name) for record in records}) == 1}
    empty = {name for name in result.columns if records and all(record[name] is None for record in records)}
    columns = [name for name in result.columns if name not in constant | empty]
    return Result(columns, [tuple(record[name] for name in columns) for record in records])
