"""`dagster dev` for a project, reloaded whenever an edit or a run changes what it should show."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from datetime import UTC, datetime

import dagster as dg

from ton_assets.announcements import announce_warehouse, clear_failures
from ton_assets.graph import REPORTS
from ton_assets.launch import TAG, dagster_home
from ton_assets.notes import STALE_PAGE, States
from ton_assets.reports import serving_reports
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.results.publishing import publish
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.stages import STAGES
from ton_pipeline.stages.baseline import with_pinned_baseline

HOST = "127.0.0.1"
POLL_SECONDS = 1


@dataclass(frozen=True)
class _View:
    version: str
    states: States
    broken: set[str]


def serve(project: Project, port: int) -> None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            raise TonError(f"Port {port} cannot be used ({error.strerror}). Choose another with --port.") from error
    home, log = dagster_home(project), project.state / "logs" / "ui.log"
    workspace = home / "workspace.yaml"
    location = {"module_name": "ton_assets.definitions", "location_name": "ton", "working_directory": str(home)}
    workspace.write_text(json.dumps({"load_from": [{"python_module": location}]}))
    log.parent.mkdir(exist_ok=True)
    # A shell starts a background job with SIGINT ignored. Dagster would inherit that, and ignore SIGTERM with it.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with (
        log.open("wb") as output,
        serving_reports(project, HOST, port + 1) as reports,
        dg.DagsterInstance.from_config(str(home)) as instance,
    ):
        started = datetime.now(UTC)
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "dagster", "dev", "-w", str(workspace), "-h", HOST, "-p", str(port)],
            cwd=home,
            env=os.environ | {"DAGSTER_HOME": str(home), "TON_PROJECT": str(project.root), REPORTS: reports},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        try:
            _follow(project, instance, server, f"http://{HOST}:{port}")
            raise TonError(f"Dagster stopped. Its log is {log}.")
        except KeyboardInterrupt:
            _end_runs(instance, started)
        finally:
            server.terminate()
            server.wait()


def _follow(project: Project, instance: dg.DagsterInstance, server: subprocess.Popen[bytes], address: str) -> None:
    shown, greeted = _view(project), False
    pinned_version = published_view = announced_file = None
    while server.poll() is None:
        seconds = 0.0
        with contextlib.suppress(OSError, TonError):  # the server is not up yet, or a file is being replaced
            if not greeted:
                _ask(address, "{ version }")
                print(f"The UI is at {address}/asset-groups  (Ctrl-C stops it)")
                print(f'After an edit, "Materialize all" at {address}{STALE_PAGE} reruns only what went stale.')
                print(*shown.broken, sep="\n", flush=True)
                greeted = True
            if pinned_version != shown.version:
                _pin_baselines(project)
                pinned_version = shown.version
            start = time.monotonic()
            view, seconds = _view(project), time.monotonic() - start
            if view != shown:
                _ask(address, 'mutation { reloadRepositoryLocation(repositoryLocationName: "ton") { __typename } }')
                for message in view.broken - shown.broken:
                    print(message, flush=True)
                shown = view
            if project.warehouse.exists():
                if published_view != view:
                    clear_failures(publish(project), instance)
                    published_view = view
                if announced_file != (written := project.warehouse.stat().st_mtime_ns):  # by any command
                    announce_warehouse(project, instance)
                    announced_file = written
        time.sleep(min(30, max(POLL_SECONDS, 5 * seconds)))  # a large dataset is checked less often


def _end_runs(instance: dg.DagsterInstance, started: datetime) -> None:
    """Cancels the runs that were launched from the UI, and says which. Those of `ton run` go on."""
    under_way = [dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED]
    for run in instance.get_runs(dg.RunsFilter(statuses=under_way, created_after=started)):
        if TAG not in run.tags:
            experiments = ", ".join(sorted({key.path[0] for key in run.asset_selection or ()})) or "all assets"
            print(
                f"This ends the run {run.run_id[:8]} ({experiments}). What it finished is kept, and the next run "
                "resumes the rest, training from its last checkpoint.",
                flush=True,
            )
            with contextlib.suppress(dg.DagsterError):  # a terminal's Ctrl-C has reached the run's server too
                instance.run_launcher.terminate(run.run_id)


def _pin_baselines(project: Project) -> None:
    """A model that cannot be reached does not stop the UI. A run that needs it says why."""
    plan = plan_project(project, STAGES)
    for file in plan.nodes:
        with contextlib.suppress(TonError):
            with_pinned_baseline(plan, file)


def _view(project: Project) -> _View:
    plan = plan_project(project, STAGES)
    return _View(plan.version, States.of(plan), {f"Warning: {message}" for message in plan.broken.values()})


def _ask(address: str, query: str) -> None:
    body, headers = json.dumps({"query": query}).encode(), {"Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"{address}/graphql", body, headers), timeout=120).close()
