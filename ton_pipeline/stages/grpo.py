"""The declaration of the grpo stage."""

from typing import Any

from ton_pipeline.choosing.settings import ChoiceKeys
from ton_pipeline.data.schema import REJECTS
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.footprint import SKIP_TOKENS, Footprint, Steps
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Quality, Stage
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.tables import FLAG, INT, REAL, TEXT, Table
from ton_pipeline.stages.checks import WELL_FORMED, ModelCheck, well_formed
from ton_pipeline.stages.dataset import kinds_of
from ton_pipeline.stages.scores_keys import ScoresKeys, Scoring
from ton_pipeline.training.grpo.settings import Grpo, GrpoKeys
from ton_pipeline.training.tables import (
    STEPS,
    TIMINGS,
    TRIAL_STEPS,
    VALIDATIONS,
    ValidatedParams,
    check_batch,
    training_fields,
)

ROLLOUTS = Table(
    "rollouts",
    {
        "step": INT,
        **dict.fromkeys(("example_id", "mode", "completion"), TEXT),
        "reward": REAL,
        **dict.fromkeys(("skipped", "correct", "format_ok", "truncated"), FLAG),
        "completion_tokens": INT,
    },
    name="rollouts",
    description="Every completion that GRPO sampled.",
)


class GrpoParams(ValidatedParams):
    grpo: Grpo
    scoring: Scoring
    choice_follows: bool = False
    """Then GRPO only improves the answers of each mode, and knows no price."""

    @property
    def engine(self) -> str:
        return self.grpo.engine


class GrpoStage(Stage[GrpoParams]):
    """The model after GRPO, which has learned from rewards."""

    keys = GrpoKeys
    trains = True
    tables = (STEPS, TIMINGS, VALIDATIONS, ROLLOUTS, REJECTS)
    preview = Preview(ROLLOUTS, ["step", "completion", "reward"], curves=["reward", "skip_rate", "mean_tokens"])
    quality_check = WELL_FORMED

    def plan(self, scope: Scope) -> Planned[GrpoParams] | None:
        if not (grpo := scope.keys(GrpoKeys).grpo):
            return None
        follows = scope.keys(ChoiceKeys).choice is not None
        tuning = scope.keys(GrpoKeys).tuning
        embedded = (
            "`tuning.bits: 4`"
            if tuning.bits
            else tuning.vision and tuning.method == "lora" and "LoRA on the vision tower"
        )
        if embedded and grpo.engine in ("vllm", "server"):
            raise TonError(f"grpo.engine: with {embedded} the trainer samples its own rollouts. Remove it.")
        engine = "transformers" if embedded else scope.engine("grpo", grpo.engine)
        own = {"engine": engine, "token_price": None, "token_budget": None}
        params = GrpoParams(
            **training_fields(scope),
            grpo=grpo.model_copy(update=own | ({"think_price": 0.0} if follows else {})),
            scoring=scope.keys(ScoresKeys).scoring,
            choice_follows=follows,
            validation=scope.keys(GrpoKeys).validation,
        )
        fast_only = "grpo.engine" if grpo.engine in ("vllm", "server") else None
        return Planned(
            params,
            {name: scope.nodes.get(name) for name in ("dataset", "sft")},
            [params.prompt.template, *kinds_of(scope), *grpo.rewards],
            check=ModelCheck.of_training(scope, grpo.max_tokens, fast_only, fits_choice=follows),
        )

    def check(self, params: GrpoParams, placement: Placement) -> None:
        check_batch("grpo.prompts_per_step", params.grpo.prompts_per_step, placement)
        if params.engine == "vllm" and placement.execution.devices % placement.vllm.tensor_parallel:
            raise TonError(
                f"vllm.tensor_parallel is {placement.vllm.tensor_parallel}, and GRPO's engines share the trainer's "
                "GPUs. Make `execution.devices` a multiple of it."
            )

    def footprint(self, params: GrpoParams) -> Footprint:
        grpo, fit = params.grpo, "prompts_per_pass" not in params.grpo.model_fields_set
        skips = grpo.generations // 2 if grpo.price_key() else 0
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

    def run(self, job: Job[GrpoParams]) -> Metrics:
        from ton_pipeline.training.grpo.run import run

        return run(job)


STAGE = GrpoStage()
