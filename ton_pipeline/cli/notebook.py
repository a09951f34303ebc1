"""The commands, for a notebook."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas

from ton_pipeline.cli.selection import experiment_name, nodes_of
from ton_pipeline.cli.status import statuses_of
from ton_pipeline.cli.variants import write_variant
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.results.warehouse.query import executed
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.stages import STAGES

_TON = [sys.executable, "-P", "-u", "-c", "from ton_pipeline.cli.app import main; main()"]


class OpenProject:
    def __init__(self, project: Project) -> None:
        self._project = project

    def run(
        self,
        experiment: str,
        until: str | None = None,
        arms: Sequence[str] = (),
        set: Mapping[str, Any] | None = None,
    ) -> pandas.DataFrame:
        """`ton run`, whose output it prints. Returns the experiment's rows of `skip_stats`."""
        project = self._project
        name = write_variant(project, experiment, set) if set else experiment_name(experiment)
        flags = [f"--arm={arm}" for arm in ([arms] if isinstance(arms, str) else arms)]
        _follow([*_TON, "run", f"--project={project.root}", *flags, *[f"--until={until}"] * bool(until), "--", name])
        names = sorted({node.experiment for node in nodes_of(plan_project(project, STAGES), name)})
        return self.sql("FROM skip_stats WHERE list_contains($names, experiment)", {"names": names})

    def status(self, experiment: str | None = None) -> pandas.DataFrame:
        """A row for each asset, and one in the state `broken` for each file that cannot be used."""
        plan = plan_project(self._project, STAGES)
        broken = [{"asset": name, "state": "broken", "reason": cause} for name, cause in plan.broken.items()]
        return pandas.DataFrame([*map(asdict, statuses_of(plan, experiment)), *([] if experiment else broken)])

    def sql(self, query: str, parameters: dict[str, Any] | None = None) -> pandas.DataFrame:
        """The query is read-only. It names a parameter as `$name`."""
        with executed(self._project, query, parameters, unfinished=True) as cursor:
            return cursor.df()


def open_project(folder: str | os.PathLike[str] = ".") -> OpenProject:
    if not (root := Path(folder).expanduser().resolve()).is_dir():
        raise TonError(f"There is no folder {root}.")
    return OpenProject(Project(root))


def _follow(command: list[str]) -> None:
    """A run has a process of its own, because Dagster takes over the signals and the imports of the one it is in."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
    ) as process:
        assert process.stdout
        error = ""
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
                error += line if error or line.startswith("Error: ") else ""
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            process.communicate()
            raise
    if process.returncode:
        raise TonError(error.removeprefix("Error: ").strip() or "The run failed. Its output says why.")
