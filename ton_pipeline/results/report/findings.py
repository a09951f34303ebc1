"""What the warehouse says about one arm. The report and the model card both tell it."""

from dataclasses import dataclass
from pathlib import Path

from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.results.warehouse.query import query
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.stages.scores import SCORES

LEAST_WELL_FORMED = 0.5
"""An arm with a smaller share of well-formed replies gets no verdict."""


@dataclass(frozen=True)
class Findings:
    experiment: str
    split: str
    arm: str
    ways: list[Record]
    """Each arm and mode, with its verdict against the baseline."""
    judged: Record
    baseline: Record | None
    awaited: list[str]
    """The arms that the verdict is about and that have no results yet. With any, there is no verdict."""
    file: str
    """The name by which the experiment is run."""

    @property
    def command(self) -> list[str]:
        """The arguments of `ton` that make the results that are lacking."""
        return ["run", self.file, *(word for arm in self.awaited for word in ("--arm", arm))]

    @property
    def export_command(self) -> list[str]:
        return ["export", self.experiment, "exported", "--arm", self.arm]

    @property
    def malformed(self) -> bool:
        return _malformed(self.judged)

    @property
    def saving(self) -> float:
        """The share of the baseline's output tokens."""
        assert self.baseline
        return float(1 - self.judged["mean_tokens"] / self.baseline["mean_tokens"])

    @property
    def no_verdict(self) -> str:
        """Why there is no baseline to judge against."""
        if self.awaited:
            return f"There is no verdict, because there are no results of {' or '.join(self.awaited)} yet."
        if self.malformed:
            return (
                f"There is no verdict, because only {self.judged['format_rate']:.0%} of its replies are a think block "
                "and then an answer. The lengths of such replies say nothing about skipping."
            )
        return "There is no verdict, because there is no baseline."

    @property
    def enough(self) -> list[Record]:
        """The ways that never think, and pass."""
        return [way for way in self.ways if way["skip_rate"] == 1 and way["verdict"] == "pass"]


def _malformed(way: Record) -> bool:
    return bool(way["mode"] != "direct" and way["format_rate"] < LEAST_WELL_FORMED)


def ask(project: Project, name: str, **parameters: object) -> list[Record]:
    return query(project, Path(__file__).with_name(f"{name}.sql").read_text(encoding="utf-8"), parameters).records()


def findings(inventory: Inventory, experiment: str, arm: str | None = None) -> Findings:
    """Where the arm to be judged has no results yet, another's are shown."""
    plan, file = inventory.plan, inventory.plan.file_of(experiment) or experiment
    ways = ask(plan.project, "ways", experiment=experiment, arm=arm)
    own = {way["mode"]: way for way in ways if way["judged"]}
    if not own:
        reason = inventory.out_of_date.get(experiment)
        earlier = f": {reason}. Its earlier ones are in `history.skip_stats`" if reason else ""
        raise TonError(f"`{experiment}` has no current results{earlier}. `ton run {file}` makes them.")
    judged, report = own.get("auto") or next(iter(own.values())), plan.reports[experiment]
    scored = {
        e.owner.arm
        for e in inventory.entries
        if e.latest and e.owner and e.owner.experiment == experiment and SCORES in e.stage.tables
    }
    awaited = [name for name in dict.fromkeys((arm or report.arm, report.baseline)) if name and name not in scored]
    for way in ways if awaited or _malformed(judged) else ():
        way.update(verdict=None, is_baseline=False)
    baseline = next((way for way in ways if way["is_baseline"] and way is not judged), None)
    return Findings(experiment, judged["split"], judged["arm"], ways, judged, baseline, awaited, file)
