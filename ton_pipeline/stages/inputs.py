"""Turns a job into the values that the other folders take. torch is imported only once a model is asked for."""

import functools
from typing import TYPE_CHECKING, Any

from ton_pipeline.answers.prompts import Template, template
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.data.examples import read_examples
from ton_pipeline.example import Example
from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.params import THINK_BLOCK, ModelParams, PromptedParams
from ton_pipeline.stages.keys import Scoring
from ton_pipeline.stages.params import TrainingParams
from ton_pipeline.training.settings import Tuning

if TYPE_CHECKING:
    from ton_pipeline.engines.shards import ShardedRunner
    from ton_pipeline.models.loading import ModelSource
    from ton_pipeline.training.run import TrainingRun


def examples_of(job: Job[Any]) -> list[Example]:
    return read_examples(job.project, job.inputs["dataset"])


def wording_of(job: Job[PromptedParams]) -> Template:
    return template(job.project, job.params.prompt.template)


def scorer_of(source: "ModelSource", scoring: Scoring) -> Scorer:
    return Scorer(source.project, scoring.tolerance, native=source.prompter.native)


def model_of(job: Job[ModelParams]) -> "ModelSource":
    """Each parent that holds a model is a checkpoint, under the parent's name."""
    from ton_pipeline.models.loading import Checkpoint, ModelSource

    checkpoints = {}
    for name, parent in job.inputs.items():
        if (folder := parent.folder / "model").is_dir():
            tuning, native = Tuning(**parent.parameters["tuning"]), THINK_BLOCK in parent.metrics
            checkpoints[name] = Checkpoint(folder, parent.content, tuning.vision, tuning.bits == 4, native)
    return ModelSource(job.project, job.params, checkpoints, job.warn)


def runner_of(job: Job[ModelParams]) -> "ShardedRunner":
    from ton_pipeline.engines.shards import ShardedRunner

    return ShardedRunner(model_of(job), job.placement, job.progress)


def training_run_of(job: Job[TrainingParams]) -> "TrainingRun":
    from ton_pipeline.capacity.sizing import Sizing
    from ton_pipeline.training.run import TrainingRun

    params, source = job.params, model_of(job)
    return TrainingRun(
        source=source,
        wording=wording_of(job),
        examples=examples_of(job),
        tuning=params.tuning,
        seed=params.seed,
        validation=params.validation,
        placement=job.placement,
        stage=job.stage.name,
        asset=job.asset,
        key=job.key,
        out=job.out,
        progress=job.progress,
        warn=job.warn,
        gpu_sizing=functools.partial(Sizing.on_this_gpu, job.stage, params, job.placement, source),
    )
