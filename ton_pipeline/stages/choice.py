"""The declaration of the choice stage."""

from pydantic import Field

from ton_pipeline.choosing.settings import ChoiceKeys
from ton_pipeline.example import Example
from ton_pipeline.runtime.experiment.section import Section
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Stage
from ton_pipeline.runtime.store.tables import REAL, TEXT, Table
from ton_pipeline.stages.gains import GAINS
from ton_pipeline.training.tables import TrainingParams, training_fields

CHOICES = Table(
    "choices",
    {"example_id": TEXT, "p_skip": REAL},
    name="choices",
    description="Each example of `gains`, with the `p_skip` that a choice fitted without that example gives it.",
)


class Prices(Section):
    think_price: float | None
    token_price: float | None
    token_budget: float | None


class ChoiceParams(TrainingParams):
    grpo: Prices
    """They enter only here, so changing one repeats neither GRPO nor the measuring of gains."""
    examples: int = Field(exclude=True)
    """For estimates. The gains stage decides."""


class ChoiceStage(Stage[ChoiceParams]):
    """The model after GRPO, edited to think where that is worth its price. Its checkpoint is named `grpo`."""

    keys = ChoiceKeys
    trains = True
    tables = (CHOICES,)
    preview = Preview(GAINS, ["think_reward", "skip_reward", "think_tokens", "skip_tokens"], parent="gains")

    def plan(self, scope: Scope) -> Planned[ChoiceParams] | None:
        keys = scope.keys(ChoiceKeys)
        if not keys.choice or not (grpo := keys.grpo):
            return None
        prices = Prices(think_price=grpo.think_price, token_price=grpo.token_price, token_budget=grpo.token_budget)
        params = ChoiceParams(**training_fields(scope), grpo=prices, examples=keys.choice.examples)
        parents = {name: scope.nodes[name] for name in ("dataset", "grpo", "gains")}
        return Planned(params, parents, [params.prompt.template], one_device=True)

    def footprint(self, params: ChoiceParams) -> Footprint:
        return Footprint("choice", 8, trained=params.trained, probed=params.examples)

    def work(self, params: ChoiceParams, examples: list[Example]) -> float:
        return min(super().work(params, examples), params.examples)

    def run(self, job: Job[ChoiceParams]) -> Metrics:
        from ton_pipeline.choosing.fitting import run

        return run(job)


STAGE = ChoiceStage()
