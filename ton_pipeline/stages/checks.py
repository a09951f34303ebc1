"""Checks that several stages declare: of their output, and of the model and data before any training."""

from typing import Any, Self

from ton_pipeline.answers.prompts import template
from ton_pipeline.choosing.sample import unseen_examples
from ton_pipeline.data.examples import held_out, training_examples
from ton_pipeline.errors import TonError
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import DataCheck, Quality
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.stages.inputs import examples_of
from ton_pipeline.stages.keys import PipelineKeys

WELL_FORMED = "format_rate", "At least 90% of the completions are well-formed."


def well_formed(artifact: Artifact) -> Quality:
    rate = artifact.metrics["format_rate"]
    return Quality(rate >= 0.9, {"format_rate": rate})


class ModelCheck(DataCheck):
    """The prompts fit the model's context, its family supports the settings, and training fits the disk."""

    training_tokens: int | None = None
    held_out_tokens: int | None = None
    splits: list[str] | None = None
    sharded: bool = False
    """Training is under FSDP, which needs the fast path."""
    method: str | None = None
    """The tuning method, by which the disk is checked."""

    @classmethod
    def of_training(cls, scope: Scope, max_tokens: int | None = None) -> Self:
        return cls(
            **scope.model(),
            prompt=scope.settings.prompt,
            training_tokens=max_tokens,
            sharded=scope.keys(Placement).execution.strategy == "fsdp",
            method=scope.keys(PipelineKeys).tuning.method,
        )

    def run(self, job: Job[Any]) -> None:
        from ton_pipeline.models import context
        from ton_pipeline.models.loading import ModelSource

        source, wording = ModelSource(job.project, self), template(job.project, self.prompt.template)
        prompter, examples = source.prompter, examples_of(job)
        if self.sharded and not prompter.family:
            raise TonError(f"execution.strategy: `{prompter.config.model_type}` models do not support it. Remove it.")
        if self.held_out_tokens:
            context.held_out_prompts(prompter, held_out(examples, self.splits), wording, self.held_out_tokens)
        if self.training_tokens:
            context.fitting_prompts(prompter, training_examples(examples), wording, self.training_tokens, "grpo")
        if self.method:
            context.refuse_a_small_disk(source, self.method)


class ChoiceCheck(DataCheck):
    """The model has a layer that the choice can edit, and the dataset has rows to fit the choice on."""

    trained: bool

    def run(self, job: Job[Any]) -> None:
        from ton_pipeline.models.last_layer import has_gated_mlp
        from ton_pipeline.models.loading import ModelSource

        unseen_examples(examples_of(job), trained=self.trained)
        prompter = ModelSource(job.project, self).prompter
        if not prompter.family and not has_gated_mlp(prompter.config, self.trust_remote_code):
            raise TonError(
                f"choice: it edits a gated MLP in the last layer, which `{prompter.config.model_type}` models lack. "
                "Remove `choice` and any price. `grpo.skip_bonus` rewards skips in any model."
            )
