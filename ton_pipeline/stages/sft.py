"""The stage `sft`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ton_pipeline.data.schema import REJECTS
from ton_pipeline.example import Example
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.footprint import Footprint, Steps
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Quality, Stage
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.files import read_json
from ton_pipeline.runtime.store.tables import Table
from ton_pipeline.stages.checks import WELL_FORMED, ModelCheck, well_formed
from ton_pipeline.stages.corpus import CORPUS
from ton_pipeline.stages.dataset import kinds_of
from ton_pipeline.stages.inputs import scorer_of, training_run_of
from ton_pipeline.stages.keys import PipelineKeys, Scoring
from ton_pipeline.stages.params import TRIAL_STEPS, TrainingParams, check_batch, training_fields
from ton_pipeline.stages.thoughts import STYLE
from ton_pipeline.training.settings import Sft
from ton_pipeline.training.tables import STEPS, TIMINGS, VALIDATIONS

if TYPE_CHECKING:
    from ton_pipeline.training.run import TrainingRun
    from ton_pipeline.training.sft.targets import Corpus


class SftParams(TrainingParams):
    sft: Sft
    scoring: Scoring | None = None
    """Only validation scores answers."""


class SftStage(Stage[SftParams]):
    """The model after supervised fine-tuning on the corpus."""

    keys = PipelineKeys
    trains = True
    tables: Sequence[Table] = (STEPS, TIMINGS, VALIDATIONS, REJECTS)
    preview = Preview(CORPUS, ["thought", "dropped"], parent="corpus", curves=["loss"])
    quality_check = WELL_FORMED

    def plan(self, scope: Scope) -> Planned[SftParams] | None:
        keys = scope.keys(PipelineKeys)
        if not keys.sft:
            return None
        scoring, kinds = (keys.scoring, kinds_of(scope)) if keys.validation else (None, [])
        params = SftParams(**training_fields(scope), sft=keys.sft, validation=keys.validation, scoring=scoring)
        parents = {name: scope.nodes[name] for name in ("dataset", "corpus")}
        return Planned(params, parents, [params.prompt.template, *kinds], check=ModelCheck.of_training(scope))

    def run(self, job: Job[SftParams]) -> Metrics:
        from ton_pipeline.training import ranks
        from ton_pipeline.training.sft.run import train_sft

        run = training_run_of(job)
        corpus = corpus_of(job, run)
        metrics = train_sft(run, job.params.sft, corpus.targets, scorer_of(run.source, job.params.scoring or Scoring()))
        if ranks.own() == 0:
            REJECTS.write(job.out, corpus.rejects)
        return {**metrics, "rejected": len(corpus.rejects)}

    def check(self, params: SftParams, placement: Placement) -> None:
        check_batch("sft.batch_size", params.sft.batch_size, placement)

    def footprint(self, params: SftParams) -> Footprint:
        sft, fit = params.sft, "examples_per_pass" not in params.sft.model_fields_set
        steps = Steps("sft.examples_per_pass", sft.examples_per_pass, fit, sft.trl.activation_checkpointing)
        return Footprint("sft", sft.batch_size, trained=params.trained, steps=steps)

    def quality(self, params: SftParams, artifact: Artifact) -> Quality:
        return well_formed(artifact)

    def trial_edits(self, params: SftParams) -> dict[str, Any]:
        return {"sft.steps": TRIAL_STEPS, "validation": None, "scoring": None}

    def work(self, params: SftParams, examples: list[Example]) -> float:
        return params.sft.steps or params.sft.epochs * super().work(params, examples) / params.sft.batch_size


def corpus_of(job: Job[SftParams], run: "TrainingRun") -> "Corpus":
    from ton_pipeline.training.sft.targets import tokenize

    stored = job.inputs["corpus"]
    return tokenize(run, CORPUS.read(stored), read_json(stored.folder / STYLE, "plain"), job.params.sft.max_tokens)


STAGE = SftStage()
