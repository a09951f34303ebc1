"""The stage `gains`."""

from statistics import fmean

from pydantic import Field

from ton_pipeline.answers.rewards import Reward
from ton_pipeline.choosing.sample import MODES, sample_of, unseen_examples
from ton_pipeline.data.examples import with_golds
from ton_pipeline.example import Example
from ton_pipeline.runtime.experiment.section import Section
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import PromptedParams
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Stage
from ton_pipeline.runtime.store.tables import FLAG, INT, REAL, TEXT, Table
from ton_pipeline.stages.checks import ChoiceCheck
from ton_pipeline.stages.inputs import examples_of, runner_of, scorer_of, wording_of
from ton_pipeline.stages.keys import PipelineKeys, Scoring
from ton_pipeline.stages.scorer import scorer_calls
from ton_pipeline.stages.stopping import model_so_far, only_stops

_OF_A_MODE = {"completion": TEXT, "reward": REAL, "correct": FLAG, "tokens": INT}
GAINS = Table(
    "gains",
    {"example_id": TEXT, **{f"{mode}_{name}": kind for mode in MODES for name, kind in _OF_A_MODE.items()}},
    name="gains",
    description="What the choice is fitted on: rows that training did not see, forced to think and forced to skip.",
)


class Decoding(Section):
    engine: str
    max_tokens: int


class Sample(Section):
    examples: int


class GainsParams(PromptedParams):
    evaluate: Decoding
    choice: Sample
    scoring: Scoring
    seed: int
    rewards: list[str] = []
    trained: bool
    batch_size: int = Field(exclude=True)

    @property
    def engine(self) -> str:
        return self.evaluate.engine


class GainsStage(Stage[GainsParams]):
    """What a thought gains and costs on each example of a sample that training did not see."""

    tables = (GAINS,)
    preview = Preview(GAINS, ["think_reward", "skip_reward", "think_tokens", "skip_tokens"])

    def plan(self, scope: Scope) -> Planned[GainsParams] | None:
        keys, model, prompt = scope.keys(PipelineKeys), model_so_far(scope), scope.settings.prompt
        if not keys.choice or only_stops(scope):
            return None
        params = GainsParams(
            **scope.model(),
            prompt=prompt,
            evaluate=Decoding(
                engine=scope.engine("evaluate", keys.evaluate.engine), max_tokens=keys.evaluate.max_tokens
            ),
            choice=Sample(examples=keys.choice.examples),
            scoring=keys.scoring,
            seed=scope.seed,
            rewards=keys.grpo.rewards if keys.grpo else [],
            trained=model is not None,
            batch_size=keys.evaluate.batch_size,
        )
        return Planned(
            params,
            {"dataset": scope.nodes["dataset"], "model": model},
            [prompt.template, *scorer_calls(scope), *params.rewards],
            check=ChoiceCheck(**scope.model(), prompt=prompt, trained=params.trained),
        )

    def run(self, job: Job[GainsParams]) -> Metrics:
        from ton_pipeline.choosing.gains import measure_gains
        from ton_pipeline.engines.completions import Generating

        params, runner = job.params, runner_of(job)
        unseen = with_golds(unseen_examples(examples_of(job), trained=params.trained))
        examples = sample_of(unseen, params.choice.examples, params.seed)
        reward = Reward(scorer_of(runner.source, params.scoring), params.rewards)
        checkpoint, max_tokens = "model" if params.trained else "base", params.evaluate.max_tokens
        records = measure_gains(
            Generating(runner, checkpoint, max_tokens, params.batch_size), examples, wording_of(job), reward
        )
        GAINS.write(job.out, records)
        return {
            "examples": len(records),
            **{f"{mode}_accuracy": fmean(record[f"{mode}_correct"] for record in records) for mode in MODES},
            "engine": runner.source.engine,
        }

    def footprint(self, params: GainsParams) -> Footprint:
        max_tokens = params.evaluate.max_tokens
        return Footprint("evaluate", params.batch_size, (max_tokens,) * len(MODES), max_tokens)

    def work(self, params: GainsParams, examples: list[Example]) -> float:
        return min(len(with_golds(unseen_examples(examples, trained=params.trained))), params.choice.examples)


STAGE = GainsStage()
