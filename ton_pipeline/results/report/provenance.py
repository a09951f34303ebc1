"""What was trained on what, from the outputs that an arm's results were made of."""

from dataclasses import dataclass
from typing import Any

from ton_pipeline.results.report.findings import Findings
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.stages.scores import SCORES


@dataclass(frozen=True)
class Origin:
    stages: dict[str, Artifact]
    """Of the arm's first seed."""
    parameters: dict[str, Any]

    @property
    def data(self) -> str:
        dataset = self.parameters["dataset"]
        return str(dataset.get("path") or dataset.get("name") or dataset.get("task") or dataset["source"])

    @property
    def date(self) -> str:
        return str(max(each.manifest["created"] for each in self.stages.values()))[:10]


def kept_steps(stages: dict[str, Artifact]) -> list[str]:
    """A sentence for each stage that kept its best checkpoint."""
    return [
        f"{name.upper()} kept the weights of step {each.metrics['kept_step']} of {each.metrics['steps']}, "
        "which did best on the validation split."
        for name, each in stages.items()
        if "kept_step" in each.metrics
    ]


def provenance_of(inventory: Inventory, found: Findings) -> Origin:
    entry = next(
        entry
        for entry in inventory.entries
        if entry.latest
        and entry.owner
        and SCORES in entry.stage.tables
        and (entry.owner.experiment, entry.owner.arm) == (found.experiment, found.arm)
    )
    return Origin({each.stage: each for each in entry.lineage}, entry.parameters)
