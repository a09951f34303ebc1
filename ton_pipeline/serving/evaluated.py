"""The stored outputs behind an arm's last evaluation, whether or not its experiment has changed since."""

from dataclasses import dataclass
from pathlib import Path

from ton_pipeline.errors import TonError
from ton_pipeline.hashing import file_digest
from ton_pipeline.plugins import plugin_file
from ton_pipeline.project import Project
from ton_pipeline.runtime.inventory import Entry, Inventory
from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.ledger import last_run
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.fingerprints import fingerprint
from ton_pipeline.stages.predictions import STAGE, PredictionsParams


@dataclass(frozen=True)
class Evaluated:
    experiment: str
    arm: str
    seed: int | None
    scores: Entry

    @property
    def stale_reason(self) -> str | None:
        return self.scores.stale_reason

    @property
    def stages(self) -> dict[str, Artifact]:
        return {each.stage: each for each in self.scores.lineage}

    @property
    def params(self) -> PredictionsParams:
        return PredictionsParams.model_validate(self.stages["predictions"].parameters)

    @property
    def checkpoint(self) -> str:
        return self.params.evaluate.checkpoints[-1]

    def job(self, project: Project, out: Path) -> Job[PredictionsParams]:
        """That of the stage `predictions`, as it ran. It refuses if a file outside the store has changed since."""
        params, by_content = self.params, {each.content: each for each in self.scores.lineage}
        changed = [name for name, content in params.code.items() if file_digest(plugin_file(project, name)) != content]
        if params.model_files and fingerprint(project, [project.path(params.model)]) != params.model_files:
            changed.append(params.model)
        if changed:
            raise TonError(
                f"`{changed[0]}` has changed or moved since the arm `{self.arm}` was evaluated, so an export would be "
                "another model. Put it back as it was, or run the experiment again."
            )
        inputs = {name: by_content[content] for name, content in self.stages["predictions"].parent_contents.items()}
        return Job(project, STAGE, params, inputs, out)


def evaluations(inventory: Inventory, experiment: str, arm: str) -> list[Evaluated]:
    """For each seed of the arm the current one, or else the last that was made, if all its stages are still stored."""
    found: dict[int | None, Evaluated] = {}
    for entry in inventory.entries:  # the current ones come first
        owner = entry.owner
        if not owner or (entry.stage.name, owner.experiment, owner.arm) != ("scores", experiment, arm):
            continue
        last = last_run(inventory.plan.project, owner.asset)
        is_last = last and last.key == entry.artifact.key and len(entry.lineage) > len(owner.ancestors)
        if entry.stale_reason is None or is_last:
            found.setdefault(owner.seed, Evaluated(experiment, arm, owner.seed, entry))
    return list(found.values())
