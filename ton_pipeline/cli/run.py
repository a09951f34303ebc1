"""`ton run`."""

from pathlib import Path

from ton_pipeline.cli.printing import print_table
from ton_pipeline.cli.progress import Display
from ton_pipeline.cli.selection import experiment_name, nodes_of, select
from ton_pipeline.cli.summary import summary
from ton_pipeline.cli.understood import understood
from ton_pipeline.errors import TonError
from ton_pipeline.experiment.json_schema import attach_schema
from ton_pipeline.pipeline.outputs import Outputs
from ton_pipeline.pipeline.plan import Node, plan_project
from ton_pipeline.pipeline.preflight import preflight
from ton_pipeline.project import Project, recipes
from ton_pipeline.report.freshness import report_status
from ton_pipeline.warehouse.build import publish
from ton_pipeline.warehouse.query import Result, query


def run_experiment(project: Project, experiment: str, until: str | None, arms: list[str], *, trial: bool) -> None:
    name, display = experiment_name(experiment), Display()
    if name not in project.own_experiments() and name in recipes():
        attach_schema(file := project.init(name))
        display.console.print(f"Wrote {file}", markup=False, highlight=False)
    plan, outputs = plan_project(project), Outputs(project)
    nodes = select(nodes_of(plan, name), until, arms)
    for other in plan.broken.values():
        display.warn(other)

    if trial:
        from ton_pipeline.cli.trial import run_trial

        return run_trial(project, nodes, display)
    datasets = {node.asset: node for node in nodes if node.stage == "dataset"}

    def explain(asset: str) -> None:
        if (node := datasets.pop(asset, None)) and (found := Outputs(project).find(node)):
            later = (n for n in plan.all_nodes() if (n.experiment, n.stage) == (node.experiment, "predictions"))
            display.say(understood(project, found, next(later).params["prompt"]["template"]))

    display.after = explain
    if pending := [node for node in nodes if not _in_step(node, outputs)]:
        for warning in preflight(project, (node for node in pending if not outputs.find(node))):
            display.warn(warning)
        from ton_assets.launch import launch

        with display:
            failures = launch(plan, pending, display)
        if failures:
            raise TonError("\n".join(f"{asset} failed. {message}" for asset, message in failures.items()))
    else:
        display.console.print("Nothing is stale.")
        publish(plan)
    for asset in list(datasets) if until == "dataset" else ():
        explain(asset)
    print_table(_results(project, nodes))
    for scored in dict.fromkeys(node.experiment for node in nodes if node.stage == "scores"):
        if report_status(plan, scored).state != "fresh":
            from ton_pipeline.report.page import write_report

            write_report(plan, scored)
        display.console.print(f"Report: {project.report(scored)}", markup=False, highlight=False, soft_wrap=True)
        print("", *summary(plan, scored), sep="\n", flush=True)


def _in_step(node: Node, outputs: Outputs) -> bool:
    """In the store, and in Dagster's history too. After a reverted edit only the first holds."""
    found, last = outputs.find(node), outputs.last_run(node)
    return bool(found and last and (last["content"], last["code_version"]) == (found.content, node.code_version))


def _results(project: Project, nodes: list[Node]) -> Result:
    """The skip statistics, or the dataset's splits after a run that stops short of them."""
    scored = [node for node in nodes if node.stage == "scores"]
    file = Path(__file__).with_name("results.sql" if scored else "splits.sql")
    result = query(project, file.read_text(encoding="utf-8"))
    wanted = {(node.experiment, node.arm) for node in scored} or {(node.experiment, None) for node in nodes}
    records = [record for record in result.records() if (record["experiment"], record.get("arm")) in wanted]
    constant = {name for name in ("experiment", "seed") if len({record.get(name) for record in records}) == 1}
    columns = [name for name in result.columns if name not in constant]
    return Result(columns, [tuple(record[name] for name in columns) for record in records])
