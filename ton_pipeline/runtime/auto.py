"""The values of keys that say `auto`. An experiment keeps those that it first got, even on another machine."""

from ton_pipeline.project import Project
from ton_pipeline.runtime.store.pins import add_pins, auto_entry, read_pins


class AutoValues:
    def __init__(self, project: Project, experiment: str) -> None:
        self._project, self._experiment, self._pins = project, experiment, read_pins(project)

    def get(self, key: str, arm: str) -> str | None:
        """A pin for the arm outranks the experiment's."""
        for_arm = self._pins.get(auto_entry(self._experiment, key, arm))
        return for_arm or self._pins.get(auto_entry(self._experiment, key))

    def keep(self, values: dict[str, str]) -> None:
        add_pins(self._project, {auto_entry(self._experiment, key): value for key, value in values.items()})
