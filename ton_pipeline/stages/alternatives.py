"""The stage `alternatives`."""

from collections import defaultdict

from pydantic import Field

from ton_pipeline.data.examples import held_out
from ton_pipeline.example import Example
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import PromptedParams
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Stage
from ton_pipeline.runtime.store.tables import FLAG, INT, REAL, TEXT, Table
from ton_pipeline.stages.choice import STOP_SCORES
from ton_pipeline.stages.gains import Decoding
from ton_pipeline.stages.inputs import examples_of, runner_of, scorer_of, wording_of
from ton_pipeline.stages.keys import PipelineKeys, Scoring
from ton_pipeline.stages.scorer import scorer_calls
from ton_pipeline.stages.stopping import only_stops
from ton_pipeline.stages.stops import StopsParams, read_thoughts

TRADEOFFS = Table(
    "tradeoffs",
    {
        **dict.fromkeys(("split", "method"), TEXT),
        "setting": REAL,
        "estimated": FLAG,
        "n": INT,
        **dict.fromkeys(("accuracy", "agreement", "mean_tokens"), REAL),
    },
    name="tradeoffs",
    description="Accuracy against tokens: of the stop at each threshold, of its alternatives, and of the best stop.",
)


class AlternativesParams(PromptedParams):
    evaluate: Decoding
    scoring: Scoring
    draws_seed: int
    splits: list[str] | None = Field(exclude=True)
    """For estimates. The stage `stops` decides."""
    batch_size: int = Field(exclude=True)

    @property
    def engine(self) -> str:
        return self.evaluate.engine


class AlternativesStage(Stage[AlternativesParams]):
    """What a fixed cap on the thought, the model's own no-think switch and "be brief" give, beside the stop."""

    tables = (TRADEOFFS,)

    def plan(self, scope: Scope) -> Planned[AlternativesParams] | None:
        choice = scope.keys(PipelineKeys).choice
        if not (choice and choice.alternatives and only_stops(scope)):
            return None
        stops = scope.nodes["stops"].params
        assert isinstance(stops, StopsParams)
        shared = ("prompt", "evaluate", "scoring", "draws_seed", "splits", "batch_size")
        return Planned(
            AlternativesParams(**scope.model(), **{name: getattr(stops, name) for name in shared}),
            {name: scope.nodes[name] for name in ("dataset", "stops", "choice")},
            [stops.prompt.template, *scorer_calls(scope)],
        )

    def run(self, job: Job[AlternativesParams]) -> Metrics:
        from ton_pipeline.choosing.alternatives import Comparison
        from ton_pipeline.engines.completions import Generating
        from ton_pipeline.engines.factory import one_vllm

        params, runner, choice = job.params, runner_of(job), job.inputs["choice"]
        generating = Generating(runner, "base", params.evaluate.max_tokens, params.batch_size, params.draws_seed)
        examples, thoughts = {each.example_id: each for each in examples_of(job)}, read_thoughts(job.inputs["stops"])
        p_stops = defaultdict[str, list[float]](list)
        for row in STOP_SCORES.read(choice):
            p_stops[row["example_id"]].append(row["p_stop"])

        records, scorer = [], scorer_of(runner.source, params.scoring)
        with one_vllm():
            for split in sorted({each.split for each in thoughts} - {each.split for each in thoughts if each.fitted}):
                own = [thought for thought in thoughts if thought.split == split]
                ids = [thought.example_id for thought in own]
                comparison = Comparison([examples[each] for each in ids], own, [p_stops[each] for each in ids])
                records += comparison.estimated(choice.metrics["lowest_stop_threshold"])
                records += comparison.generated(generating, wording_of(job), scorer, choice.metrics["stop_threshold"])
        TRADEOFFS.write(job.out, records)
        return {"points": len(records), "engine": runner.source.engine}

    def footprint(self, params: AlternativesParams) -> Footprint:
        max_tokens = params.evaluate.max_tokens
        return Footprint("evaluate", params.batch_size, (max_tokens,), max_tokens)

    def work(self, params: AlternativesParams, examples: list[Example]) -> float:
        return sum(example.split != "validation" for example in held_out(examples, params.splits))


STAGE = AlternativesStage()
