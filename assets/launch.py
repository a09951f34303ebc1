"""Launches a run from this process, on the instance that `ton ui` shows, and follows its log."""

import logging
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import dagster as dg
from dagster._core.code_pointer import CustomPointer, ModuleCodePointer
from dagster._core.definitions.assets.job.asset_job import IMPLICIT_ASSET_JOB_NAME
from dagster._core.definitions.reconstruct import ReconstructableJob, ReconstructableRepository
from filelock import FileLock

from ton_assets.executor import Run, pinned
from ton_assets.graph import build_definitions
from ton_assets.names import asset_key, is_result, report_key, step_names
from ton_pipeline.errors import TonError, advice_for
from ton_pipeline.project import Project
from ton_pipeline.runtime.job import Event
from ton_pipeline.runtime.plan import Node, Plan

POLL_SECONDS = 1
TAG = ".dagster/ton_run"
"""Dagster's UI hides a tag that starts so."""
INTERRUPTED = "It was interrupted."


class Observer(Protocol):
    """`at` is the time of the entry in the run's log."""

    def started(self, asset: str, at: float) -> None: ...

    def event(self, asset: str, event: Event, at: float) -> None: ...

    def finished(self, asset: str, at: float, *, computed: bool) -> None: ...


def dagster_home(project: Project) -> Path:
    """Two processes that make the instance's databases at once would collide, so that is done here."""
    home = project.state / "dagster"
    if "?" in str(home):  # SQLAlchemy would take the rest of the path for a query, and write somewhere else
        raise TonError(f"Dagster cannot keep its history under {project.root}. Rename the folder that has a `?`.")
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if not (home / "ready").exists():
            if not (home / "dagster.yaml").exists():
                shutil.copy(Path(__file__).with_name("dagster.yaml"), home)
            with dg.DagsterInstance.from_config(str(home)) as instance:
                instance.get_runs_count()
                instance.all_asset_keys()
            (home / "ready").touch()
    return home


def definitions_of(file: str) -> dg.Definitions:
    run = Run.read(file)
    return build_definitions(run.plan, run)


def _job(run: Run) -> ReconstructableJob:
    """The job that the UI launches. `build_reconstructable_job` refuses it, because its name is reserved."""
    pointer = CustomPointer(ModuleCodePointer(__name__, definitions_of.__name__), (str(run.file),), ())
    return ReconstructableJob(ReconstructableRepository(pointer), IMPLICIT_ASSET_JOB_NAME)


def launch(plan: Plan, nodes: list[Node], observer: Observer) -> None:
    """Raises with a line for each asset that failed. The assets that do not need it have still run."""
    reports = {node.experiment for node in nodes if is_result(node)} & plan.reports.keys()
    names = step_names(plan)
    assets, done = {step: asset for asset, step in names.items()}, threading.Event()
    # Dagster's own capture of standard output would take the progress bars with it.
    quiet = {
        "compute_logs": {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        dg.DagsterInstance.local_temp(str(dagster_home(plan.project)), overrides=quiet) as instance,
        pinned(plan, {}) as run,
        ThreadPoolExecutor(1) as pool,
    ):
        tags, stages = {TAG: run.file.parent.name}, {names[node.asset]: node.asset for node in nodes}
        following = pool.submit(_follow, instance, tags, stages, observer, done)
        try:
            result = dg.execute_job(
                _job(run),
                instance,
                run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
                tags=tags,
                asset_selection=[*map(asset_key, nodes), *map(report_key, reports)],
            )
        finally:
            done.set()
        following.result()
    failures = [f"{assets[str(e.step_key)]} failed. {_message(e, plan)}" for e in result.get_step_failure_events()]
    if not result.success:
        raise TonError("\n".join(failures) or f"The run failed. {_message(result.all_events[-1], plan)}")


def _follow(
    instance: dg.DagsterInstance,
    tags: dict[str, str],
    assets: dict[str, str],
    observer: Observer,
    done: threading.Event,
) -> None:
    runs, cursor, last = list[str](), None, False
    while not last:
        last = done.wait(POLL_SECONDS)
        if runs := runs or list(instance.get_run_ids(dg.RunsFilter(tags=tags))):
            found = instance.get_records_for_run(runs[0], cursor)
            cursor = found.cursor
            for entry in (record.event_log_entry for record in found.records):
                if asset := assets.get(entry.step_key or ""):
                    _tell(observer, asset, entry)


def _tell(observer: Observer, asset: str, entry: dg.EventLogEntry) -> None:
    if entry.dagster_event_type == dg.DagsterEventType.STEP_START:
        observer.started(asset, entry.timestamp)
    elif made := entry.asset_materialization:
        observer.finished(asset, entry.timestamp, computed=bool(made.metadata["computed"].value))
    elif not entry.is_dagster_event and not entry.user_message.startswith("[pipes]"):
        text = entry.user_message
        if event := Event(text) if entry.level == logging.WARNING else Event.of_progress(text):
            observer.event(asset, event, entry.timestamp)


def _message(event: dg.DagsterEvent, plan: Plan) -> str:
    data = event.event_specific_data
    if failure := getattr(data, "user_failure_data", None):
        return str(failure.description)
    error = getattr(data, "error", None)
    if error is None or "DagsterExecutionInterruptedError" in error.to_string():
        return INTERRUPTED
    if error.cls_name == "ChildProcessCrashException":
        return "Its process was killed, most likely for lack of memory."
    return advice_for(RuntimeError(error.to_string()), plan.project.root) or str((error.cause or error).to_string())
