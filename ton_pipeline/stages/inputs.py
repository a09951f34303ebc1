"""The model and the prompt of a job."""

from pathlib import Path

from ton_pipeline.answers.prompts import Template, template
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.models.loading import Checkpoint, ModelSource
from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.params import THINK_BLOCK, ModelParams, PromptedParams
from ton_pipeline.stages.scores_keys import Scoring
from ton_pipeline.training.settings import Tuning


def model_of(job: Job[ModelParams]) -> ModelSource:
    """Each parent that holds a model is a checkpoint, under the parent's name."""
    checkpoints = {
        name: checkpoint_of(each.folder, each.content, Tuning(**each.parameters["tuning"]), THINK_BLOCK in each.metrics)
        for name, each in job.inputs.items()
        if (each.folder / "model").is_dir()
    }
    return ModelSource(job.project, job.params, checkpoints, job.warn)


def checkpoint_of(output: Path, content: str | None, tuning: Tuning, native: bool = True) -> Checkpoint:
    return Checkpoint(output / "model", content, tuning.vision, tuning.bits == 4, native)


def scorer_of(source: ModelSource, scoring: Scoring) -> Scorer:
    return Scorer(source.project, scoring.tolerance, native=source.prompter.native)


def wording_of(job: Job[PromptedParams]) -> Template:
    return template(job.project, job.params.prompt.template)
