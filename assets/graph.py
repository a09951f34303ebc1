"""One unpartitioned asset for each node of a plan. Dagster cannot tell which partitions are stale."""

import os
from collections.abc import Iterator
from typing import Any

import dagster as dg

from ton_assets import steps
from ton_assets.executor import Run, executor_of
from ton_assets.names import WAREHOUSE, asset_key, identifier, identifiers, is_result, report_key, step_names
from ton_assets.notes import STALE_PAGE, STALE_TAG, States, sentence
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest
from ton_pipeline.results.publishing import publish
from ton_pipeline.runtime.plan import Node, Plan

REPORTS = "TON_REPORTS_ADDRESS"
"""The variable by which `ton ui` says where it serves the reports."""


def build_definitions(plan: Plan, run: Run | None = None) -> dg.Definitions:
    """`run` is None in the code location, and the pinned run in the processes that execute one."""
    names = step_names(plan)
    states = States() if run else States.of(plan)
    assets = [
        _stage_asset(run, node, names[node.asset], states, priority=-place)
        for place, node in enumerate(plan.all_nodes())
    ]
    assets += [_report_asset(plan, name, names[f"{name}/report"], states) for name in plan.reports]
    return dg.Definitions(
        assets=[*assets, *_broken_specs(plan.broken), _warehouse_asset(plan, states)],
        executor=executor_of(plan, is_pinned=run is not None),
    )


def _described(asset: str, about: str, states: States) -> dict[str, Any]:
    """An asset's description and tags."""
    description = f"{states.notes.get(asset, '')} {about}".strip()
    if asset not in states.to_rerun:
        return {"description": description}
    return {"description": f"{description} [Rerun only what went stale]({STALE_PAGE}).", "tags": {STALE_TAG: ""}}


def _stage_asset(run: Run | None, node: Node, name: str, states: States, priority: int) -> dg.AssetsDefinition:
    labels = [node.arm, None if node.seed is None else f"seed-{node.seed}"]
    spec = dg.AssetSpec(
        asset_key(node),
        deps=[asset_key(parent) for parent in node.parents.values()],
        group_name=identifier(node.experiment),
        code_version=node.code_version,
        metadata={"parameters": dg.MetadataValue.json(node.params.as_json())},
        **_described(node.asset, node.stage.__doc__ or "", states),
        kinds={label[:40] for label in labels if label},  # the graph shows these, and only the last part of a key
    )
    check = node.stage.quality_check

    @dg.multi_asset(
        name=name,
        specs=[spec],
        check_specs=[dg.AssetCheckSpec(check[0], asset=spec.key, description=check[1])] if check else [],
        op_tags={"dagster/priority": priority},
    )
    def stage(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult[Any]]:
        assert run, "only the code location's own executor can run a stage"
        with steps.step(run.plan.project.root):
            result = steps.run_stage(context, run, node)
        yield result

    return stage


def _warehouse_asset(plan: Plan, states: States) -> dg.AssetsDefinition:
    """Dagster would call it unsynced for as long as it depended on results that have never been made."""

    @dg.asset(
        key=WAREHOUSE,
        deps=[asset_key(node) for node in plan.all_nodes() if is_result(node) and node.asset not in states.no_results],
        description="`warehouse.duckdb`, for `ton sql` or any DuckDB client. Every run brings it up to date.",
        group_name="results",
        kinds={"duckdb"},
    )
    def warehouse() -> None:
        with steps.step(plan.project.root):
            publish(plan.project)

    return warehouse


def _report_asset(plan: Plan, experiment: str, name: str, states: States) -> dg.AssetsDefinition:
    results = [node for node in plan.nodes_of(experiment) if is_result(node)]
    address = os.environ.get(REPORTS) and f"{os.environ[REPORTS]}/{experiment}.html"
    link = f" [Open the report]({address})." if address else ""
    about = f"One HTML page with the verdict, the arms, the curves, the dial and examples.{link}"
    spec = dg.AssetSpec(
        report_key(experiment),
        deps=[asset_key(node) for node in results],
        **_described(f"{experiment}/report", about, states),
        group_name=identifier(experiment),
        code_version=digest([(node.code_version, plan.reports[experiment].model_dump()) for node in results])[:12],
        metadata={"report": dg.MetadataValue.url(address)} if address else {},
    )

    @dg.multi_asset(name=name, specs=[spec], op_tags={"dagster/priority": -len(plan.all_nodes())})
    def report() -> dg.MaterializeResult[Any]:
        from ton_pipeline.results.report.findings import NoResultsError
        from ton_pipeline.results.report.page import write_report

        with steps.step(plan.project.root):
            try:
                return dg.MaterializeResult(metadata={"file": str(write_report(plan.project, experiment))})
            except NoResultsError as error:
                raise TonError(f"{error.cause}. Materialize its scores first, with all that they need.") from None

    return report


def _broken_specs(broken: dict[str, str]) -> Iterator[dg.AssetSpec]:
    """Each shows in its experiment's group, and in one whose name is seen while all groups are collapsed.

    They cannot be materialized, so "Materialize all" runs the other experiments.
    """
    for name, unique in identifiers(list(broken)).items():
        description = sentence(broken[name])
        yield dg.AssetSpec([unique, "BROKEN_FILE"], description=description, group_name=identifier(name))
        yield dg.AssetSpec(["BROKEN_FILES", f"{unique}_yaml"], description=description, group_name="BROKEN_FILES")
