"""The stage `pass_rates`."""

from statistics import fmean
from typing import Any

from ton_pipeline.data.examples import training_examples
from ton_pipeline.runtime.experiment.section import Section
from ton_pipeline.runtime.footprint import SKIP_TOKENS, Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import ModelParams, PointFormat
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Stage
from ton_pipeline.runtime.store.tables import REAL, TEXT, Table
from ton_pipeline.stages.inputs import examples_of, runner_of, scorer_of
from ton_pipeline.stages.keys import PipelineKeys, Scoring
from ton_pipeline.stages.scorer import scorer_calls

PASS_RATES = Table(
    "pass_rates",
    {"example_id": TEXT, "pass_rate": REAL},
    name="pass_rates",
    description="How often the base model answers a training example correctly without a thought.",
    labels=["experiment", "arm"],
)
SHARD = {"vllm": 512, "server": 128, "transformers": 8}


class Sampling(Section):
    engine: str
    samples: int


class PassRatesParams(ModelParams):
    pass_rates: Sampling
    scoring: Scoring

    @property
    def engine(self) -> str:
        return self.pass_rates.engine


class PassRatesStage(Stage[PassRatesParams]):
    """How often the base model answers each training example correctly without a thought. It sets adaptive dropout."""

    level = "arm"
    tables = (PASS_RATES,)
    preview = Preview(PASS_RATES, ["pass_rate"])

    def plan(self, scope: Scope) -> Planned[PassRatesParams] | None:
        corpus, keys = scope.keys(PipelineKeys).corpus, scope.keys(PipelineKeys)
        if not keys.sft or not corpus.adaptive:
            return None
        params = PassRatesParams(
            **scope.model(),
            prompt=PointFormat.of(scope.settings.prompt),
            pass_rates=Sampling(engine=scope.engine("evaluate", keys.evaluate.engine), samples=corpus.samples),
            scoring=keys.scoring,
        )
        return Planned(params, {"dataset": scope.nodes["dataset"]}, scorer_calls(scope))

    def footprint(self, params: PassRatesParams) -> Footprint:
        return Footprint("evaluate", SHARD["transformers"], (SKIP_TOKENS,) * params.pass_rates.samples)

    def run(self, job: Job[PassRatesParams]) -> Metrics:
        from ton_pipeline.thoughts.pass_rates import pass_rates

        runner, examples = runner_of(job), training_examples(examples_of(job))
        scorer, engine = scorer_of(runner.source, job.params.scoring), str(runner.source.engine)
        rates = pass_rates(runner, examples, scorer, job.params.pass_rates.samples, SHARD[engine])
        PASS_RATES.write(job.out, [{"example_id": name, "pass_rate": rate} for name, rate in rates.items()])
        return {"examples": len(rates), "pass_rate": fmean(rates.values()), "engine": engine}


def pass_rates_of(job: Job[Any]) -> dict[str, float] | None:
    """For a later stage. It has them where its dropout is adaptive."""
    if "pass_rates" not in job.inputs:
        return None
    return {row["example_id"]: row["pass_rate"] for row in PASS_RATES.read(job.inputs["pass_rates"])}


STAGE = PassRatesStage()
