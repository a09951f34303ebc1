"""The declaration of the predictions stage."""

from typing import Any

import pyarrow as pa

from ton_pipeline.data.examples import held_out
from ton_pipeline.example import Example
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import PromptedParams
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Stage
from ton_pipeline.runtime.store.tables import FLAG, INT, REAL, TEXT, Table
from ton_pipeline.stages.checks import ModelCheck
from ton_pipeline.stages.predictions_keys import Evaluate, PredictionsKeys

COMPLETION_KEY = dict.fromkeys(("checkpoint", "split", "mode", "example_id"), TEXT)
TOKEN_COUNTS = dict.fromkeys(("prompt_tokens", "completion_tokens", "thought_tokens"), INT)
COMPLETIONS = Table(
    "completions",
    {**COMPLETION_KEY, "completion": TEXT, "truncated": FLAG, **TOKEN_COUNTS, "p_skip": REAL, "frame": pa.list_(REAL)},
)
LATENCIES = Table(
    "latencies",
    {**COMPLETION_KEY, "seconds": REAL},
    incidental=True,
    name="latencies",
    description="The time of single requests to each arm's last checkpoint.",
)


class PredictionsParams(PromptedParams):
    evaluate: Evaluate

    @property
    def engine(self) -> str:
        return self.evaluate.engine


class PredictionsStage(Stage[PredictionsParams]):
    """Each checkpoint's greedy completions on the held-out splits: choosing freely, made to think and made to skip."""

    keys = PredictionsKeys
    tables = (COMPLETIONS, LATENCIES)
    preview = Preview(COMPLETIONS, ["checkpoint", "mode", "completion"])

    def plan(self, scope: Scope) -> Planned[PredictionsParams]:
        keys, nodes, prompt = scope.keys(PredictionsKeys), scope.nodes, scope.settings.prompt
        own = {"engine": scope.engine("evaluate", keys.evaluate.engine), "checkpoints": keys.checkpoints()}
        evaluate = keys.evaluate.model_copy(update=own)
        # The model of the choice stage takes the place of GRPO's, under the same name.
        trained = {"sft": nodes.get("sft"), "grpo": nodes.get("choice") or nodes.get("grpo")}
        return Planned(
            PredictionsParams(**scope.model(), prompt=prompt, evaluate=evaluate),
            {"dataset": nodes["dataset"], **{name: trained[name] for name in trained if name in evaluate.checkpoints}},
            [prompt.template],
            check=ModelCheck(
                **scope.model(), prompt=prompt, held_out_tokens=evaluate.max_tokens, splits=evaluate.splits
            ),
        )

    def footprint(self, params: PredictionsParams) -> Footprint:
        evaluate = params.evaluate
        lengths = (evaluate.max_tokens,) * (len({*evaluate.modes, "skip"}) + evaluate.direct)
        return Footprint("evaluate", evaluate.batch_size, lengths, evaluate.max_tokens)

    def trial_edits(self, params: PredictionsParams) -> dict[str, Any]:
        return {"evaluate.timed": 0}

    def work(self, params: PredictionsParams, examples: list[Example]) -> float:
        return len(held_out(examples, params.evaluate.splits))

    def run(self, job: Job[PredictionsParams]) -> Metrics:
        from ton_pipeline.stages.predictions_run import run

        return run(job)


STAGE = PredictionsStage()
