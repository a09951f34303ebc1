"""What the warehouse says about one arm. The report and the model card both tell it."""

from dataclasses import dataclass
from pathlib import Path

from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.store.tables import Record
from ton_pipeline.warehouse.query import query


@dataclass(frozen=True)
class Findings:
    experiment: str
    split: str
    arm: str
    ways: list[Record]
    """Each arm and mode, with its verdict against the baseline."""
    judged: Record
    baseline: Record | None

    @property
    def enough(self) -> list[Record]:
        """The ways that never think, and pass."""
        return [way for way in self.ways if way["skip_rate"] == 1 and way["verdict"] == "pass"]


def ask(project: Project, name: str, **parameters: object) -> list[Record]:
    return query(project, Path(__file__).with_name(f"{name}.sql").read_text(encoding="utf-8"), parameters).records()


def findings(project: Project, experiment: str, arm: str | None = None) -> Findings:
    """Where the arm that the experiment names has no results yet, another stands in."""
    ways = ask(project, "ways", experiment=experiment, arm=arm)
    own = {way["mode"]: way for way in ways if way["judged"]}
    if not own:
        raise TonError(f"`{experiment}` has no fresh results. `ton run {experiment}` makes them.")
    judged = own.get("auto") or next(iter(own.values()))
    baseline = next((way for way in ways if way["is_baseline"] and way is not judged), None)
    return Findings(experiment, judged["split"], judged["arm"], ways, judged, baseline)
