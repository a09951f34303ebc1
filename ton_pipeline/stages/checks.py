"""Checks that several stages declare."""

from typing import Any, Self

from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import DataCheck, Quality
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.training.settings import SftKeys

WELL_FORMED = "format_rate", "At least 90% of the completions are well-formed."


def well_formed(artifact: Artifact) -> Quality:
    rate = artifact.metrics["format_rate"]
    return Quality(rate >= 0.9, {"format_rate": rate})


class ModelCheck(DataCheck):
    """The prompts fit the model's context, its family supports the settings, and training fits the disk."""

    training_tokens: int | None = None
    held_out_tokens: int | None = None
    splits: list[str] | None = None
    fast_only: str | None = None
    """A key that needs the fast path."""
    method: str | None = None
    fits_choice: bool = False

    @classmethod
    def of_training(
        cls, scope: Scope, max_tokens: int | None = None, fast_only: str | None = None, *, fits_choice: bool = False
    ) -> Self:
        sharded = scope.keys(Placement).execution.strategy == "fsdp"
        return cls(
            **scope.model(),
            prompt=scope.settings.prompt,
            training_tokens=max_tokens,
            fast_only=fast_only or ("execution.strategy" if sharded else None),
            method=scope.keys(SftKeys).tuning.method,
            fits_choice=fits_choice,
        )

    def run(self, job: Job[Any]) -> None:
        from ton_pipeline.models.context import refuse_what_cannot_work  # it loads torch

        refuse_what_cannot_work(self, job)
