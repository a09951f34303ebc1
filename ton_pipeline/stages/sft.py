"""The declaration of the sft stage."""

from typing import Any

from ton_pipeline.data.schema import REJECTS
from ton_pipeline.example import Example
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.footprint import Footprint, Steps
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Quality, Stage
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.stages.checks import WELL_FORMED, ModelCheck, well_formed
from ton_pipeline.stages.corpus import CORPUS
from ton_pipeline.stages.dataset import kinds_of
from ton_pipeline.stages.scores_keys import ScoresKeys, Scoring
from ton_pipeline.training.settings import Sft, SftKeys
from ton_pipeline.training.tables import (
    STEPS,
    TIMINGS,
    TRIAL_STEPS,
    VALIDATIONS,
    ValidatedParams,
    check_batch,
    training_fields,
)


class SftParams(ValidatedParams):
    sft: Sft
    scoring: Scoring | None = None
    """Only validation scores answers."""


class SftStage(Stage[SftParams]):
    """The model after SFT, which knows both forms: thought and skip."""

    keys = SftKeys
    trains = True
    tables = (STEPS, TIMINGS, VALIDATIONS, REJECTS)
    preview = Preview(CORPUS, ["thought", "dropped"], parent="corpus", curves=["loss"])
    quality_check = WELL_FORMED

    def plan(self, scope: Scope) -> Planned[SftParams] | None:
        if not (sft := scope.keys(SftKeys).sft):
            return None
        validation = scope.keys(SftKeys).validation
        scoring, kinds = (scope.keys(ScoresKeys).scoring, kinds_of(scope)) if validation else (None, [])
        params = SftParams(**training_fields(scope), sft=sft, validation=validation, scoring=scoring)
        parents = {name: scope.nodes[name] for name in ("dataset", "corpus")}
        return Planned(params, parents, [params.prompt.template, *kinds], check=ModelCheck.of_training(scope))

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

    def run(self, job: Job[SftParams]) -> Metrics:
        from ton_pipeline.training.sft.run import run

        return run(job)


STAGE = SftStage()
