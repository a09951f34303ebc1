"""The stage `grpo`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ton_pipeline.data.schema import REJECTS
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.footprint import SKIP_TOKENS, Footprint, Steps
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import Json, edited
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Quality, Stage
from ton_pipeline.runtime.store.artifacts import Artifact, Store
from ton_pipeline.stages.checks import WELL_FORMED, ModelCheck, well_formed
from ton_pipeline.stages.inputs import scorer_of, training_run_of
from ton_pipeline.stages.keys import PipelineKeys, Scoring
from ton_pipeline.stages.params import TRIAL_STEPS, TrainingParams, check_batch, engine_for_sampling, training_fields
from ton_pipeline.stages.scorer import rewards_hold, scorer_calls, without_scorer
from ton_pipeline.stages.skip_sft import model_after_sft
from ton_pipeline.training.grpo.settings import Grpo
from ton_pipeline.training.tables import ROLLOUTS, STEPS, TIMINGS, VALIDATIONS


class GrpoParams(TrainingParams):
    grpo: Grpo
    scoring: Scoring
    choice_follows: bool = False
    """Then half of each group is forced to think and half to skip, and GRPO only improves the answers of each mode."""

    @property
    def engine(self) -> str:
        return self.grpo.engine


class GrpoStage(Stage[GrpoParams]):
    """The model after GRPO, which has learned from rewards."""

    keys = PipelineKeys
    trains = True
    tables = (STEPS, TIMINGS, VALIDATIONS, ROLLOUTS, REJECTS)
    preview = Preview(ROLLOUTS, ["step", "completion", "reward"], curves=["reward", "skip_rate", "mean_tokens"])
    quality_check = WELL_FORMED

    def plan(self, scope: Scope) -> Planned[GrpoParams] | None:
        keys = scope.keys(PipelineKeys)
        if not (grpo := keys.grpo):
            return None
        follows = keys.choice is not None
        # Every price gives the same parameters, so that changing one repeats no training.
        prices = {"think_price": 0.0 if follows else None, "token_price": None, "token_budget": None}
        params = GrpoParams(
            **training_fields(scope),
            grpo=grpo.model_copy(update={"engine": _engine(scope, grpo), **prices}),
            scoring=keys.scoring,
            choice_follows=follows,
            validation=keys.validation,
        )
        return Planned(
            params,
            {"dataset": scope.nodes["dataset"], "sft": model_after_sft(scope)},
            [params.prompt.template, *scorer_calls(scope), *grpo.rewards],
            check=ModelCheck.of_training(scope, grpo.max_tokens),
        )

    def run(self, job: Job[GrpoParams]) -> Metrics:
        from ton_pipeline.training.grpo.run import train_grpo

        params, run = job.params, training_run_of(job)
        if "sft" in job.inputs and (rate := job.inputs["sft"].metrics["format_rate"]) < params.grpo.min_format_rate:
            raise TonError(
                f"The SFT model is well-formed on {rate:.0%} of its probes, so GRPO would find no format to reward. "
                "Raise `sft.epochs` or `sft.learning_rate`, or set `grpo.min_format_rate: 0` to go on regardless."
            )
        scorer = scorer_of(run.source, params.scoring)
        skip_rates = {step["skip_rate"] for step in STEPS.read(job.inputs["sft"])} if "sft" in job.inputs else set()
        is_control = skip_rates in ({0}, {1})
        return train_grpo(
            run, params.grpo, scorer, _shorter_run(job), both_modes=params.choice_follows, is_control=is_control
        )

    def check(self, params: GrpoParams, placement: Placement) -> None:
        check_batch("grpo.prompts_per_step", params.grpo.prompts_per_step, placement)
        if params.engine == "vllm" and placement.execution.devices % placement.vllm.tensor_parallel:
            raise TonError(
                f"vllm.tensor_parallel is {placement.vllm.tensor_parallel}, and GRPO's engines share the trainer's "
                "GPUs. Make `execution.devices` a multiple of it."
            )

    def essential(self, parameters: Json) -> Json:
        return without_scorer(parameters)

    def still_holds(self, project: Project, stored: Artifact, parents: Mapping[str, Artifact]) -> bool:
        return rewards_hold(project, parents["dataset"], stored)

    def footprint(self, params: GrpoParams) -> Footprint:
        grpo, fit = params.grpo, "prompts_per_pass" not in params.grpo.model_fields_set
        skips = grpo.generations // 2 if params.choice_follows else 0
        lengths = (grpo.max_tokens,) * (grpo.generations - skips) + (min(SKIP_TOKENS, grpo.max_tokens),) * skips
        checkpointing = grpo.trl.activation_checkpointing
        steps = Steps("grpo.prompts_per_pass", grpo.prompts_per_pass, fit, checkpointing, reference=grpo.beta > 0)
        return Footprint("grpo", grpo.prompts_per_step, lengths, grpo.max_tokens, params.trained, steps)

    def quality(self, params: GrpoParams, artifact: Artifact) -> Quality:
        return well_formed(artifact)

    def trial_edits(self, params: GrpoParams) -> dict[str, Any]:
        return {"grpo.steps": TRIAL_STEPS, "grpo.min_format_rate": 0, "validation": None}

    def work(self, params: GrpoParams, examples: list[Example]) -> float:
        return params.grpo.steps


def _engine(scope: Scope, grpo: Grpo) -> str:
    """The trainer samples its own rollouts where vLLM cannot."""
    tuning = scope.keys(PipelineKeys).tuning
    if tuning.bits:
        cause = "`tuning.bits: 4`"
    elif tuning.vision and tuning.method == "lora":
        cause = "LoRA on the vision tower"
    else:
        return engine_for_sampling(scope, "grpo", grpo.engine, grpo.temperature)
    if grpo.engine in ("vllm", "server"):
        raise TonError(f"grpo.engine: with {cause} the trainer samples its own rollouts. Remove it.")
    return "transformers"


def _shorter_run(job: Job[GrpoParams]) -> Path | None:
    """The end state of the longest stored run that differs from this one only by having fewer steps.

    At a constant learning rate that run is the start of this one, so raising `grpo.steps` continues it.
    """
    params, parents = job.params, {name: each.content for name, each in job.inputs.items()}
    shorter = {}
    for run in Store(job.project.store).outputs_of(job.stage.name):
        steps, file = run.parameters["grpo"]["steps"], job.project.end_state(run.key)
        ours, theirs = edited(params, {"grpo.steps": steps}).keyed(), params.keyed(run.parameters)
        same = without_scorer(ours) == without_scorer(theirs) and run.parent_contents == parents
        can_go_on = same and steps < params.grpo.steps and file.exists()
        if can_go_on and rewards_hold(job.project, job.inputs["dataset"], run):
            shorter[steps] = file
    return shorter[max(shorter)] if shorter else None


STAGE = GrpoStage()
