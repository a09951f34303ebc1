"""The stage `predictions`."""

from operator import itemgetter
from statistics import fmean
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pydantic import Field

from ton_pipeline.answers.prompts import direct_prompt
from ton_pipeline.data.examples import held_out
from ton_pipeline.example import Example
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import PromptedParams
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Stage
from ton_pipeline.runtime.store.tables import FLAG, INT, REAL, TEXT, Record, Table
from ton_pipeline.stages.checks import ModelCheck
from ton_pipeline.stages.inputs import examples_of, runner_of, wording_of
from ton_pipeline.stages.keys import Evaluate, PipelineKeys
from ton_pipeline.stages.skip_sft import model_after_sft
from ton_pipeline.stages.stopping import any_arm_only_stops, draws_seed, only_stops
from ton_pipeline.stages.stops import read_thoughts

if TYPE_CHECKING:
    from ton_pipeline.engines.completions import Generating

EDITED = ("grpo", "choice")
"""The checkpoints that can hold the choice's edit."""
COMPLETION_KEY = dict.fromkeys(("checkpoint", "split", "mode", "example_id"), TEXT)
TOKEN_COUNTS = dict.fromkeys(("prompt_tokens", "completion_tokens", "thought_tokens"), INT)
COMPLETIONS = Table(
    "completions",
    {
        **COMPLETION_KEY,
        "completion": TEXT,
        "truncated": FLAG,
        **TOKEN_COUNTS,
        "p_skip": REAL,
        "frame": pa.list_(REAL),
        "stopped": FLAG,
        "elicited_answer": TEXT,
    },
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
    draws_seed: int = 0
    only_edited: bool = False
    """The last checkpoint is the base model but for the stop."""
    branched: bool = Field(default=False, exclude=True)
    """A stage `stops` needs the base model's completions too. With their branches, they are generated once for both."""

    @property
    def engine(self) -> str:
        return self.evaluate.engine


class PredictionsStage(Stage[PredictionsParams]):
    """Each checkpoint's completions on the held-out splits: choosing freely, made to think and made to skip."""

    version = 2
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
        checkpoints: dict[str, Node | None] = {name: trained[name] for name in trained if name in evaluate.checkpoints}
        stops = nodes.get("stops") if checkpoints.keys() & set(EDITED) else None
        params = PredictionsParams(
            **scope.model(),
            prompt=prompt,
            evaluate=evaluate,
            draws_seed=draws_seed(scope),
            only_edited=bool(stops) and only_stops(scope),
            branched=evaluate.modes == ["auto"] and any_arm_only_stops(scope),
        )
        return Planned(
            params,
            {"dataset": nodes["dataset"], "stops": stops, **checkpoints},
            [prompt.template],
            check=ModelCheck(
                **scope.model(), prompt=prompt, held_out_tokens=evaluate.max_tokens, splits=evaluate.splits
            ),
        )

    def footprint(self, params: PredictionsParams) -> Footprint:
        evaluate = params.evaluate
        direct = evaluate.direct and "base" in evaluate.checkpoints
        lengths = (evaluate.max_tokens,) * (len({*evaluate.modes, "skip"}) + direct)
        return Footprint("evaluate", evaluate.batch_size, lengths, evaluate.max_tokens)

    def trial_edits(self, params: PredictionsParams) -> dict[str, Any]:
        return {"evaluate.timed": 0}

    def work(self, params: PredictionsParams, examples: list[Example]) -> float:
        return len(held_out(examples, params.evaluate.splits))

    def run(self, job: Job[PredictionsParams]) -> Metrics:
        from ton_pipeline.engines.completions import Generating
        from ton_pipeline.engines.factory import one_vllm

        params, settings, runner = job.params, job.params.evaluate, runner_of(job)
        examples = held_out(examples_of(job), settings.splits)
        checkpoints = [
            Generating(runner, name, settings.max_tokens, settings.batch_size, params.draws_seed, params.only_edited)
            for name in settings.checkpoints
        ]
        with one_vllm():
            records = [row for generating in checkpoints for row in _completions(job, generating, examples)]
            LATENCIES.write(job.out, _latencies(job, checkpoints[-1], examples, records))
        COMPLETIONS.write(job.out, records)
        return {
            "examples": len(examples),
            "completions": len(records),
            "mean_tokens": fmean(record["completion_tokens"] for record in records),
            "truncated_rate": fmean(record["truncated"] for record in records),
            "engine": runner.source.engine,
            **runner.source.block_metric,
        }


def _completions(job: Job[PredictionsParams], generating: "Generating", examples: list[Example]) -> list[Record]:
    from ton_pipeline.engines.completions import Prompts
    from ton_pipeline.engines.eliciting import elicited_answer
    from ton_pipeline.models.context import held_out_prompts
    from ton_pipeline.models.paragraphs import paragraphs_of

    settings, prompter, checkpoint = job.params.evaluate, generating.prompter, generating.checkpoint
    prompts = held_out_prompts(prompter, examples, wording_of(job), settings.max_tokens)
    asked: list[Prompts] = [dict.fromkeys(settings.modes, prompt) for prompt in prompts]
    if checkpoint == "base" and settings.direct and not prompter.native:
        for example, modes in zip(examples, asked, strict=True):
            modes["direct"] = prompter.prompt(example, direct_prompt)
    replies = generating.complete(asked, branched=job.params.branched and checkpoint == "base")
    can_stop = checkpoint in EDITED and "stops" in job.inputs
    wholes = {each.example_id: each.ids for each in read_thoughts(job.inputs["stops"])} if can_stop else {}

    def row(example: Example, mode: str, record: Record) -> Record:
        whole = wholes.get(example.example_id)
        return {
            "checkpoint": checkpoint,
            "split": example.split,
            "mode": mode,
            "example_id": example.example_id,
            **record,
            "stopped": whole is not None and paragraphs_of(prompter).was_stopped(tuple(record["ids"]), whole),
            "elicited_answer": elicited_answer(record, example),
        }

    return [row(example, *each) for example, reply in zip(examples, replies, strict=True) for each in reply.items()]


def _latencies(
    job: Job[PredictionsParams], generating: "Generating", examples: list[Example], records: list[Record]
) -> list[Record]:
    from ton_pipeline.engines.latency import latencies

    settings, last, by_id = job.params.evaluate, generating.checkpoint, {each.example_id: each for each in examples}
    mode = "auto" if "auto" in settings.modes else settings.modes[0]
    own = [record for record in records if (record["checkpoint"], record["mode"]) == (last, mode)]
    sample = [by_id[record["example_id"]] for record in timed_sample(own, settings.timed)]
    prompts = {example.example_id: generating.prompter.prompt(example, wording_of(job)) for example in sample}
    seconds = latencies(generating, prompts, settings.modes, job.project.cache / "latencies" / job.key)
    return [
        {"checkpoint": last, "split": example.split, "mode": mode, "example_id": example.example_id, "seconds": taken}
        for example in sample
        for mode, taken in seconds[example.example_id].items()
    ]


def timed_sample(completions: list[Record], most: int) -> list[Record]:
    """Of the test split, if there is one. It is spread by length, so skips and thoughts come in their shares."""
    pool = [record for record in completions if record["split"] == "test"] or completions
    ranked = sorted(pool, key=itemgetter("thought_tokens", "completion_tokens", "example_id"))
    count = min(most, len(ranked))
    return [ranked[(2 * part + 1) * len(ranked) // (2 * count)] for part in range(count)]


STAGE = PredictionsStage()
