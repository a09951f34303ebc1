"""One unpartitioned asset for each node of a plan. Dagster cannot tell which partitions are stale."""

import re
from collections.abc import Iterator
from typing import Any

import dagster as dg

from ton_assets import checks, previews
from ton_assets.reporting import Observer, Reporter
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest
from ton_pipeline.pipeline.outputs import Outputs
from ton_pipeline.pipeline.plan import Node, Plan
from ton_pipeline.pipeline.preflight import preflight
from ton_pipeline.pipeline.scheduler import Scheduler
from ton_pipeline.pipeline.stages import STAGES
from ton_pipeline.report.page import write_report
from ton_pipeline.warehouse.build import publish

WAREHOUSE = dg.AssetKey("warehouse")


def asset_key(node: Node) -> dg.AssetKey:
    return dg.AssetKey(node.asset.split("/"))


def report_key(experiment: str) -> dg.AssetKey:
    return dg.AssetKey([experiment, "report"])


def build_definitions(plan: Plan, observer: Observer | None = None) -> dg.Definitions:
    @dg.resource(description="Republishes the warehouse when a run ends, whether it is whole, partial or failed.")
    def publisher() -> Iterator[None]:
        try:
            yield
        finally:
            publish(plan)

    @dg.resource(description="With several GPUs, starts stages ahead of their turn, so that arms run side by side.")
    def scheduler() -> Iterator[Scheduler]:
        with Scheduler(plan.project) as running:
            yield running

    assets = [_stage_asset(plan, node, observer) for node in plan.all_nodes()]
    broken = [_broken_asset(name, message) for name, message in plan.broken.items()]
    return dg.Definitions(
        assets=[*assets, *broken, _warehouse_asset(plan), *(_report_asset(plan, name) for name in plan.reports)],
        resources={"publisher": publisher, "scheduler": scheduler},
        # One process loads the plan once, so an edit during a run cannot reach that run.
        executor=dg.in_process_executor,
    )


def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def _stage_asset(plan: Plan, node: Node, observer: Observer | None) -> dg.AssetsDefinition:
    spec = dg.AssetSpec(
        asset_key(node),
        deps=[asset_key(parent) for parent in node.parents.values()],
        description=STAGES[node.stage].description,
        group_name=_identifier(node.experiment),
        code_version=node.code_version,
        metadata={"parameters": dg.MetadataValue.json(node.params)},
    )

    @dg.multi_asset(
        name=f"{_identifier(node.asset)}_{digest(node.asset)[:4]}",
        specs=[spec],
        check_specs=checks.specs(node, spec.key),
        required_resource_keys={"publisher", "scheduler"},
    )
    def stage(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult[Any]]:
        reporter = Reporter(context, node.asset, observer)
        try:
            selected, outputs = context.job_def.asset_layer.executable_asset_keys, Outputs(plan.project)
            nodes = [each for each in plan.all_nodes() if asset_key(each) in selected]
            if not context.resources.scheduler.checked:
                for warning in preflight(plan.project, (each for each in nodes if not outputs.find(each))):
                    context.log.warning(warning)
            artifact, computed = context.resources.scheduler.materialize(node, nodes, reporter)
        except TonError as error:
            raise dg.Failure(str(error), allow_retries=False) from None
        reporter.finished(computed=computed)
        yield dg.MaterializeResult(
            asset_key=spec.key,
            data_version=dg.DataVersion(artifact.content),
            metadata={"computed": computed, **previews.metadata(plan.project, node, artifact)},
            check_results=checks.results(node, artifact),
        )

    return stage


def _warehouse_asset(plan: Plan) -> dg.AssetsDefinition:
    scores = [node for node in plan.all_nodes() if node.stage == "scores"]

    @dg.asset(
        key=WAREHOUSE,
        deps=[asset_key(node) for node in scores],
        description="`warehouse.duckdb`: the tables of every fresh asset, for `ton sql` or any DuckDB client.",
        group_name="results",
        code_version=_results_version(plan, scores),
        kinds={"duckdb"},
    )
    def warehouse() -> dg.MaterializeResult[Any]:
        version = dg.DataVersion(publish(plan))
        return dg.MaterializeResult(data_version=version, metadata=previews.warehouse_metadata(plan.project))

    return warehouse


def _report_asset(plan: Plan, experiment: str) -> dg.AssetsDefinition:
    scores = [node for node in plan.all_nodes() if node.stage == "scores" and node.experiment == experiment]

    @dg.multi_asset(
        name=f"{_identifier(experiment)}_report_{digest(experiment)[:4]}",
        specs=[
            dg.AssetSpec(
                report_key(experiment),
                deps=[asset_key(node) for node in scores],
                description="One HTML page with the verdict, the arms, the curves, the dial and examples.",
                group_name=_identifier(experiment),
                code_version=_results_version(plan, scores),
            )
        ],
    )
    def report() -> dg.MaterializeResult[Any]:
        try:
            return dg.MaterializeResult(metadata={"file": dg.MetadataValue.path(write_report(plan, experiment))})
        except TonError as error:
            raise dg.Failure(str(error), allow_retries=False) from None

    return report


def _results_version(plan: Plan, scores: list[Node]) -> str:
    return digest([(node.code_version, plan.reports[node.experiment].model_dump()) for node in scores])[:12]


def _broken_asset(name: str, message: str) -> dg.AssetsDefinition:
    @dg.asset(
        key=[_identifier(name), "error"],
        description=f"This experiment's file cannot be used. {previews.escape(message)}",
        group_name=_identifier(name),
    )
    def error() -> None:
        raise dg.Failure(message, allow_retries=False)

    return error
