"""Runs assets in this process, on the instance that `ton ui` shows."""

import shutil
import signal
from pathlib import Path

import dagster as dg

from ton_assets.graph import WAREHOUSE, asset_key, build_definitions, report_key
from ton_assets.reporting import Observer
from ton_pipeline.pipeline.plan import Node, Plan
from ton_pipeline.project import Project


def dagster_home(project: Project) -> Path:
    home = project.state / "dagster"
    home.mkdir(parents=True, exist_ok=True)
    if not (home / "dagster.yaml").exists():
        shutil.copy(Path(__file__).with_name("dagster.yaml"), home)
    return home


def launch(plan: Plan, nodes: list[Node], observer: Observer | None = None) -> dict[str, str]:
    """Returns a message for each asset that failed. The assets that do not need it still run."""
    scored = {node.experiment for node in nodes if node.stage == "scores"}
    keys = [*map(asset_key, nodes), *map(report_key, scored), *[WAREHOUSE] * bool(scored)]
    definitions = build_definitions(plan, observer)
    job = dg.define_asset_job("ton_run", selection=keys)
    resolved = dg.Definitions.merge(definitions, dg.Definitions(jobs=[job])).resolve_job_def(job.name)
    # Dagster's own capture of standard output would take the progress bars with it.
    quiet = {
        "compute_logs": {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with dg.DagsterInstance.local_temp(str(dagster_home(plan.project)), overrides=quiet) as instance:
        result = resolved.execute_in_process(
            instance=instance,
            raise_on_error=False,
            run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
        )
    names = {
        asset.op.name: asset.key.to_user_string()
        for asset in definitions.assets or []
        if isinstance(asset, dg.AssetsDefinition)
    }
    failures = {names[str(event.step_key)]: _message(event) for event in result.get_step_failure_events()}
    return failures if failures or result.success else {"The run": "It was interrupted."}


def _message(event: dg.DagsterEvent) -> str:
    data = event.step_failure_data
    if data.user_failure_data:
        return str(data.user_failure_data.description)
    assert data.error
    if data.error.cls_name == "DagsterExecutionInterruptedError":
        return "It was interrupted."
    return (data.error.cause or data.error).to_string()
