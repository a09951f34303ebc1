"""The stage `predictions`."""

from statistics import fmean
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ton_pipeline.answers.prompts import direct_prompt
from ton_pipeline.data.examples import held_out
from ton_pipeline.example import Example
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import PromptedParams
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Stage
from ton_pipeline.runtime.store.tables import FLAG, INT, REAL, TEXT, Record, Table
from ton_pipeline.stages.checks import ModelCheck
from ton_pipeline.stages.inputs import examples_of, runner_of, wording_of
from ton_pipeline.stages.keys import Evaluate, PipelineKeys
from ton_pipeline.stages.skip_sft import model_after_sft

if TYPE_CHECKING:
    from ton_pipeline.engines.shards import ShardedRunner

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

    keys = PipelineKeys
    tables = (COMPLETIONS, LATENCIES)
    preview = Preview(COMPLETIONS, ["checkpoint", "mode", "completion"])

    def plan(self, scope: Scope) -> Planned[PredictionsParams]:
        keys, nodes, prompt = scope.keys(PipelineKeys), scope.nodes, scope.settings.prompt
        own = {"engine": scope.engine("evaluate", keys.evaluate.engine), "checkpoints": keys.checkpoints()}
        evaluate = keys.evaluate.model_copy(update=own)
        # A checkpoint is the model after its stage, and after the stage that completes it.
        trained = {
            "sft": model_after_sft(scope),
            "grpo": nodes.get("choice") or nodes.get("grpo"),
            "choice": nodes.get("choice"),
        }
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
        from ton_pipeline.engines.factory import one_vllm

        settings, runner = job.params.evaluate, runner_of(job)
        examples = held_out(examples_of(job), settings.splits)
        with one_vllm():
            records = [row for name in settings.checkpoints for row in _completions(job, runner, name, examples)]
            LATENCIES.write(job.out, _latencies(job, runner, examples))
        COMPLETIONS.write(job.out, records)
        return {
            "examples": len(examples),
            "completions": len(records),
            "mean_tokens": fmean(record["completion_tokens"] for record in records),
            "truncated_rate": fmean(record["truncated"] for record in records),
            "engine": runner.source.engine,
            **runner.source.block_metric,
        }


def _completions(
    job: Job[PredictionsParams], runner: "ShardedRunner", checkpoint: str, examples: list[Example]
) -> list[Record]:
    from ton_pipeline.engines.completions import Prompts, complete
    from ton_pipeline.models.context import held_out_prompts

    settings, prompter = job.params.evaluate, runner.source.prompter
    prompts = held_out_prompts(prompter, examples, wording_of(job), settings.max_tokens)
    asked: list[Prompts] = [dict.fromkeys(settings.modes, prompt) for prompt in prompts]
    if checkpoint == "base" and settings.direct and not prompter.native:
        for example, modes in zip(examples, asked, strict=True):
            modes["direct"] = prompter.prompt(example, direct_prompt)
    replies = complete(runner, checkpoint, asked, settings.max_tokens, settings.batch_size)
    return [
        {"checkpoint": checkpoint, "split": example.split, "mode": mode, "example_id": example.example_id, **record}
        for example, reply in zip(examples, replies, strict=True)
        for mode, record in reply.items()
    ]


def _latencies(job: Job[PredictionsParams], runner: "ShardedRunner", examples: list[Example]) -> list[Record]:
    """Of the last checkpoint, on a sample of the test split, or without one of all that are held out."""
    from ton_pipeline.engines.latency import latencies

    settings, last, wording = job.params.evaluate, job.params.evaluate.checkpoints[-1], wording_of(job)
    pool = [example for example in examples if example.split == "test"] or examples
    sample = sorted(pool, key=lambda example: example.example_id)[: settings.timed]
    prompts = {example.example_id: runner.source.prompter.prompt(example, wording) for example in sample}
    cache = job.project.cache / "latencies" / job.key
    seconds = latencies(runner, last, prompts, settings.modes, settings.max_tokens, cache)
    return [
        {"checkpoint": last, "split": example.split, "mode": mode, "example_id": example.example_id, "seconds": taken}
        for example in sample
        for mode, taken in seconds[example.example_id].items()
    ]


STAGE = PredictionsStage()
