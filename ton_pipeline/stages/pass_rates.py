"""The declaration of the pass_rates stage."""

from ton_pipeline.runtime.experiment.section import Section
from ton_pipeline.runtime.footprint import SKIP_TOKENS, Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import ModelParams, PointFormat
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Stage
from ton_pipeline.runtime.store.tables import REAL, TEXT, Table
from ton_pipeline.stages.dataset import kinds_of
from ton_pipeline.stages.predictions_keys import PredictionsKeys
from ton_pipeline.stages.scores_keys import Scoring
from ton_pipeline.thoughts.dropout_keys import CorpusKeys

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
        corpus, keys = scope.keys(CorpusKeys).corpus, scope.keys(PredictionsKeys)
        if not keys.sft or not corpus.adaptive:
            return None
        params = PassRatesParams(
            **scope.model(),
            prompt=PointFormat.of(scope.settings.prompt),
            pass_rates=Sampling(engine=scope.engine("evaluate", keys.evaluate.engine), samples=corpus.samples),
            scoring=keys.scoring,
        )
        return Planned(params, {"dataset": scope.nodes["dataset"]}, kinds_of(scope))

    def footprint(self, params: PassRatesParams) -> Footprint:
        return Footprint("evaluate", SHARD["transformers"], (SKIP_TOKENS,) * params.pass_rates.samples)

    def run(self, job: Job[PassRatesParams]) -> Metrics:
        from ton_pipeline.thoughts.pass_rates import run

        return run(job)


STAGE = PassRatesStage()
