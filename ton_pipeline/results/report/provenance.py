"""The model, data and settings behind an arm's results."""

from dataclasses import dataclass
from typing import Any

from ton_pipeline.results.report.private_paths import name_only
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.stages.scores import SCORES

PRICES = ("token_budget", "token_price", "think_price")


@dataclass(frozen=True)
class Provenance:
    stages: dict[str, Artifact]
    """The outputs that the scores of the arm's first seed were made from, by stage."""
    parameters: dict[str, Any]
    """Those of all the stages, merged. Where two stages have a key, as `corpus` and `skip_sft` do, the later wins."""
    seed: int | None = None

    @property
    def model(self) -> str:
        return str(name_only(self.parameters["model"]))

    @property
    def data(self) -> str:
        dataset = self.parameters["dataset"]
        return str(name_only(dataset.get("path") or dataset.get("name") or dataset.get("task") or dataset["source"]))

    @property
    def date(self) -> str:
        return str(max(each.manifest["created"] for each in self.stages.values()))[:10]

    @property
    def is_trained(self) -> bool:
        return "sft" in self.stages or "grpo" in self.stages

    @property
    def stops_early(self) -> bool:
        return "choice" in self.stages and bool(self.stages["choice"].parameters["choice"].get("stop"))

    @property
    def dropout(self) -> float:
        """The share of skips among the examples that taught it to skip."""
        return float(self.parameters.get("corpus", {}).get("dropout", 0))

    @property
    def learned_to_skip(self) -> bool:
        grpo = self.parameters.get("grpo", {})
        return bool(self.dropout or self.objective or grpo.get("skip_bonus") or grpo.get("skip_reward"))

    @property
    def objective(self) -> dict[str, float]:
        """The keys that the stage `choice` was fitted to, as an experiment file names them. Empty without it."""
        if "choice" not in self.stages:
            return {}
        parameters = self.stages["choice"].parameters
        grpo = parameters.get("grpo") or {}
        prices = {f"grpo.{key}": grpo[key] for key in PRICES if grpo.get(key) is not None}
        return prices or {"choice.max_loss": parameters["choice"]["max_loss"]}


def provenances(inventory: Inventory, experiment: str) -> dict[str, Provenance]:
    """Of each arm that has scores."""
    found: dict[str, Provenance] = {}
    for entry in inventory.entries:
        if entry.latest and entry.owner and entry.owner.experiment == experiment and SCORES in entry.stage.tables:
            stages = {each.stage: each for each in entry.lineage}
            found.setdefault(str(entry.owner.arm), Provenance(stages, entry.parameters, entry.owner.seed))
    return found


def kept_steps(stages: dict[str, Artifact]) -> list[str]:
    """A sentence for each stage that kept its best checkpoint."""
    return [
        f"{name.upper()} kept the weights of step {each.metrics['kept_step']} of {each.metrics['steps']}, "
        "which did best on the validation split."
        for name, each in stages.items()
        if "kept_step" in each.metrics
    ]
