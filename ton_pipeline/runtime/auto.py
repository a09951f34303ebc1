"""What a key that says `auto` stands for: what it first resolved to in its experiment, on whichever machine."""

import functools

from ton_pipeline.project import Project
from ton_pipeline.runtime.ledger import LastRun, last_runs
from ton_pipeline.runtime.store.pins import add_pins, read_pins


class AutoValues:
    def __init__(self, project: Project, experiment: str) -> None:
        self._project, self._experiment, self._pins = project, experiment, read_pins(project)

    def get(self, key: str, arm: str) -> str | None:
        return self._pins.get(self._entry(key)) or self._as_last_run(key, arm)

    def keep(self, values: dict[str, str]) -> None:
        add_pins(self._project, {self._entry(key): value for key, value in values.items()})

    def _entry(self, key: str) -> str:
        return f"auto:{self._experiment}:{key}"

    @functools.cached_property
    def _runs_of_0_1(self) -> dict[str, LastRun]:
        return {asset: run for asset, run in last_runs(self._project, self._experiment).items() if not run.pins_auto}

    def _as_last_run(self, key: str, arm: str) -> str | None:
        """Release 0.1 pinned nothing, so the values in its runs' parameters stand in."""
        section, _, name = key.rpartition(".")
        for _, run in sorted(self._runs_of_0_1.items(), key=lambda item: item[0].split("/")[1] != arm):
            if value := (run.parameters.get(section, {}) if section else run.parameters).get(name):
                return str(value)
        return None
