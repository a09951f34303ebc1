"""The stage `stops`."""

from collections import defaultdict
from dataclasses import asdict
from statistics import fmean

import pyarrow as pa
from pydantic import Field

from ton_pipeline.choosing.sample import sample_of, unseen_examples
from ton_pipeline.choosing.thought import Point, Thought
from ton_pipeline.data.examples import held_out
from ton_pipeline.example import Example
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import PromptedParams
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Quality, Stage
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.tables import FLAG, INT, REAL, TEXT, Table
from ton_pipeline.stages.checks import ChoiceCheck
from ton_pipeline.stages.gains import Decoding, Sample
from ton_pipeline.stages.inputs import examples_of, runner_of, scorer_of, wording_of
from ton_pipeline.stages.keys import PipelineKeys, Scoring
from ton_pipeline.stages.scorer import scorer_calls
from ton_pipeline.stages.stopping import draws_seed, model_so_far, only_stops, stops_early

_EXAMPLE = {"example_id": TEXT, "split": TEXT}
_POINT = {
    **dict.fromkeys(("paragraph", "tokens", "characters"), INT),
    "answer": TEXT,
    **dict.fromkeys(("agrees", "correct", "settled"), FLAG),
    "loss": REAL,
}
STOPS = Table(
    "stops",
    _EXAMPLE | _POINT,
    name="stops",
    description="Each paragraph of each measured thought: the tokens so far, the answer, and whether it has settled.",
)
WHOLE_THOUGHTS = Table(
    "whole_thoughts",
    {
        **_EXAMPLE,
        "fitted": FLAG,
        "completion": TEXT,
        **dict.fromkeys(("completion_tokens", "reply_tokens"), INT),
        "truncated": FLAG,
        "answer": TEXT,
        "correct": FLAG,
    },
    name="whole_thoughts",
    description="The unedited model's completions, whose paragraphs are in `stops`.",
)
TOKEN_IDS = Table("token_ids", dict.fromkeys(("ids", "stopped_ids"), pa.list_(INT)))


class StopsParams(PromptedParams):
    evaluate: Decoding
    splits: list[str] | None
    choice: Sample
    scoring: Scoring
    seed: int
    draws_seed: int
    trained: bool
    skips: bool
    """The start of a thought is a point too."""
    batch_size: int = Field(exclude=True)

    @property
    def engine(self) -> str:
        return self.evaluate.engine


class StopsStage(Stage[StopsParams]):
    """The model's own thoughts, with its answer after each paragraph: on the rows to fit on, and to evaluate."""

    tables = (STOPS, WHOLE_THOUGHTS, TOKEN_IDS)
    preview = Preview(WHOLE_THOUGHTS, ["completion", "completion_tokens", "truncated"])
    quality_check = "stray_tag_rate", "After a stop, no reply holds a think tag."

    def plan(self, scope: Scope) -> Planned[StopsParams] | None:
        keys, model, prompt = scope.keys(PipelineKeys), model_so_far(scope), scope.settings.prompt
        if not keys.choice or not stops_early(scope):
            return None
        evaluate = keys.evaluate
        params = StopsParams(
            **scope.model(),
            prompt=prompt,
            evaluate=Decoding(engine=scope.engine("evaluate", evaluate.engine), max_tokens=evaluate.max_tokens),
            splits=evaluate.splits,
            choice=Sample(examples=keys.choice.examples),
            scoring=keys.scoring,
            seed=scope.seed,
            draws_seed=draws_seed(scope),
            trained=model is not None,
            skips=only_stops(scope),
            batch_size=evaluate.batch_size,
        )
        return Planned(
            params,
            {"dataset": scope.nodes["dataset"], "model": model},
            [prompt.template, *scorer_calls(scope)],
            check=ChoiceCheck(**scope.model(), prompt=prompt, trained=params.trained),
        )

    def run(self, job: Job[StopsParams]) -> Metrics:
        from ton_pipeline.choosing.settling import Labeller, stray_tag_rate
        from ton_pipeline.engines.completions import Generating
        from ton_pipeline.engines.factory import one_vllm
        from ton_pipeline.models.context import fitting_prompts
        from ton_pipeline.models.paragraphs import ROOM

        params, runner = job.params, runner_of(job)
        source, max_tokens = runner.source, params.evaluate.max_tokens
        fitted, evaluated = _fitted_and_evaluated(params, examples_of(job))
        examples = list({example.example_id: example for example in fitted + evaluated}.values())
        prompts = fitting_prompts(source.prompter, examples, wording_of(job), max_tokens + ROOM, "evaluate")
        checkpoint = "model" if params.trained else "base"
        generating = Generating(runner, checkpoint, max_tokens, params.batch_size, params.draws_seed)
        with one_vllm():
            thoughts = Labeller(generating, scorer_of(source, params.scoring), params.skips).measure(
                [example for example in examples if example.example_id in prompts],
                list(prompts.values()),
                {example.example_id for example in fitted},
            )
        STOPS.write(job.out, [vars(thought) | asdict(point) for thought in thoughts for point in thought.points])
        for table in (WHOLE_THOUGHTS, TOKEN_IDS):
            table.write(job.out, [vars(thought) for thought in thoughts])
        return {
            **_metrics([thought for thought in thoughts if thought.fitted]),
            "stray_tag_rate": stray_tag_rate(thoughts, source.prompter),
            "engine": source.engine,
        }

    def quality(self, params: StopsParams, artifact: Artifact) -> Quality:
        rate = artifact.metrics["stray_tag_rate"]
        return Quality(rate == 0, {"stray_tag_rate": rate})

    def footprint(self, params: StopsParams) -> Footprint:
        max_tokens = params.evaluate.max_tokens
        return Footprint("evaluate", params.batch_size, (max_tokens,) * 2, max_tokens)  # a thought and a branch

    def work(self, params: StopsParams, examples: list[Example]) -> float:
        return len({example.example_id for part in _fitted_and_evaluated(params, examples) for example in part})


def read_thoughts(stops: Artifact) -> list[Thought]:
    points = defaultdict[str, list[Point]](list)
    for row in STOPS.read(stops):
        points[row["example_id"]].append(Point(**{name: row[name] for name in _POINT}))
    return [
        Thought(**row, points=points[row["example_id"]], ids=tuple(own["ids"]), stopped_ids=tuple(own["stopped_ids"]))
        for row, own in zip(WHOLE_THOUGHTS.read(stops), TOKEN_IDS.read(stops), strict=True)
    ]


def _fitted_and_evaluated(params: StopsParams, examples: list[Example]) -> tuple[list[Example], list[Example]]:
    unseen = unseen_examples(examples, trained=params.trained)
    return sample_of(unseen, params.choice.examples, params.seed), held_out(examples, params.splits)


def _metrics(thoughts: list[Thought]) -> Metrics:
    whole = sum(thought.thought_tokens() for thought in thoughts)
    needed = sum(thought.thought_tokens(thought.first_settled()) for thought in thoughts)
    return {
        "examples": len(thoughts),
        "mean_tokens": fmean(thought.completion_tokens for thought in thoughts),
        "truncated_rate": fmean(thought.truncated for thought in thoughts),
        "no_short_answer_rate": fmean(thought.answer is None and not thought.truncated for thought in thoughts),
        "settled_share": 1 - needed / whole if whole else 0.0,
    }


STAGE = StopsStage()
