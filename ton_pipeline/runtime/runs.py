"""The runs that are under way. Each has a scratch folder and a lock on it, which a killed run frees."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.files import is_locked
from ton_pipeline.runtime.store.migration import ensure_current


@contextmanager
def running(project: Project) -> Iterator[Path]:
    """Yields the run's scratch folder."""
    with ExitStack() as stack:
        with _gate(project):
            (project.state / "runs").mkdir(exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=project.state / "runs"))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(FileLock(folder / "lock"))
        yield folder


def is_running(project: Project) -> bool:
    return any(map(is_locked, project.state.glob("runs/*/lock")))


@contextmanager
def no_runs(project: Project) -> Iterator[None]:
    """Refuses while a run is under way, whose files no output names yet. New runs wait until the block ends."""
    with _gate(project):
        if is_running(project):
            raise TonError("A stage is running. Try again when its run has ended.")
        yield


def leftovers(project: Project) -> list[Path]:
    """The files that killed runs left half-written. Call it inside `no_runs`."""
    scratch = ("runs/*", "trial-*", "cache/sampling/*", "cache/ray/*", "store/*/*.draft")
    folders = [path for pattern in scratch for path in project.state.glob(pattern)]
    files = [*project.state.rglob(".*.draft"), *project.root.glob(".*.draft*"), *project.root.glob("reports/.*.draft")]
    return [*folders, *(file for file in files if set(folders).isdisjoint(file.parents))]


def _gate(project: Project) -> FileLock:
    """The lock that a run takes to start. An upgrade of the store takes it too, and so must come first."""
    ensure_current(project)
    project.state.mkdir(parents=True, exist_ok=True)
    return FileLock(project.state / "runs.lock")
