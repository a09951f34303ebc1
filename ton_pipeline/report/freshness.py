"""Whether a report shows what the experiment now asks for."""

from pathlib import Path

from ton_pipeline.hashing import digest
from ton_pipeline.pipeline.outputs import Outputs
from ton_pipeline.pipeline.plan import Plan
from ton_pipeline.pipeline.status import Status
from ton_pipeline.store.files import read_json, write_json


def report_status(plan: Plan, experiment: str) -> Status:
    asset, contents = f"{experiment}/report", _contents(plan, experiment)
    if not plan.project.report(experiment).exists():
        return Status(asset, "missing", "it has not been written")
    if None in contents.values():
        return Status(asset, "stale", "some of its inputs are not fresh")
    if read_json(_stamp_file(plan, experiment)) != _stamp(plan, experiment):
        return Status(asset, "stale", "its inputs or the `report` keys changed")
    return Status(asset, "fresh")


def record_report(plan: Plan, experiment: str) -> None:
    write_json(_stamp_file(plan, experiment), _stamp(plan, experiment))


def _contents(plan: Plan, experiment: str) -> dict[str, str | None]:
    outputs = Outputs(plan.project)
    found = {node.asset: outputs.find(node) for node in plan.all_nodes() if node.experiment == experiment}
    return {asset: artifact.content if artifact else None for asset, artifact in found.items()}


def _stamp(plan: Plan, experiment: str) -> str:
    return digest(_contents(plan, experiment), plan.reports[experiment].model_dump())


def _stamp_file(plan: Plan, experiment: str) -> Path:
    return plan.project.state / "history" / experiment / "report.json"
