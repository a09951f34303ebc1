"""The declaration of the gains stage."""

from pydantic import Field

from ton_pipeline.choosing.settings import Choice, ChoiceKeys
from ton_pipeline.example import Example
from ton_pipeline.runtime.experiment.section import Section
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Stage
from ton_pipeline.runtime.store.tables import FLAG, INT, REAL, TEXT, Table
from ton_pipeline.stages.dataset import kinds_of
from ton_pipeline.stages.predictions_keys import PredictionsKeys
from ton_pipeline.stages.scores_keys import Scoring
from ton_pipeline.training.tables import TrainingParams, training_fields

MODES = ("think", "skip")
_OF_A_MODE = {"completion": TEXT, "reward": REAL, "correct": FLAG, "tokens": INT}
GAINS = Table(
    "gains",
    {"example_id": TEXT, **{f"{mode}_{name}": kind for mode in MODES for name, kind in _OF_A_MODE.items()}},
    name="gains",
    description="The labels of the choice stage, from the model after GRPO forced to think and forced to skip.",
)


class Rewarding(Section):
    engine: str
    max_tokens: int
    rewards: list[str]


class GainsParams(TrainingParams):
    grpo: Rewarding
    choice: Choice
    scoring: Scoring
    batch_size: int = Field(exclude=True)

    @property
    def engine(self) -> str:
        return self.grpo.engine


class GainsStage(Stage[GainsParams]):
    """What a thought gains and costs on each example of a sample, for the model after GRPO."""

    tables = (GAINS,)
    preview = Preview(GAINS, ["think_reward", "skip_reward", "think_tokens", "skip_tokens"])

    def plan(self, scope: Scope) -> Planned[GainsParams] | None:
        keys, choice = scope.keys(PredictionsKeys), scope.keys(ChoiceKeys).choice
        if not choice or not (grpo := keys.grpo):
            return None
        params = GainsParams(
            **training_fields(scope),
            grpo=Rewarding(engine=scope.engine("grpo", grpo.engine), max_tokens=grpo.max_tokens, rewards=grpo.rewards),
            choice=choice,
            scoring=keys.scoring,
            batch_size=keys.evaluate.batch_size,
        )
        parents = {name: scope.nodes[name] for name in ("dataset", "grpo")}
        return Planned(params, parents, [params.prompt.template, *kinds_of(scope), *grpo.rewards])

    def footprint(self, params: GainsParams) -> Footprint:
        return Footprint("grpo", params.batch_size, (params.grpo.max_tokens,) * len(MODES), params.grpo.max_tokens)

    def work(self, params: GainsParams, examples: list[Example]) -> float:
        return min(super().work(params, examples), params.choice.examples)

    def run(self, job: Job[GainsParams]) -> Metrics:
        from ton_pipeline.choosing.gains import run

        return run(job)


STAGE = GainsStage()
