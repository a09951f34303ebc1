"""The stage `choice`."""

from pydantic import Field

from ton_pipeline.choosing.sample import unseen_examples
from ton_pipeline.example import Example
from ton_pipeline.runtime.experiment.section import Section
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Stage
from ton_pipeline.runtime.store.tables import REAL, TEXT, Table
from ton_pipeline.stages.gains import GAINS, model_so_far
from ton_pipeline.stages.inputs import examples_of, model_of, wording_of
from ton_pipeline.stages.keys import PipelineKeys
from ton_pipeline.stages.params import TrainingParams, training_fields

CHOICES = Table(
    "choices",
    {"example_id": TEXT, "p_skip": REAL},
    name="choices",
    description="Each example of `gains`, with the `p_skip` that a choice fitted without that example gives it.",
)


class Prices(Section):
    think_price: float | None = None
    token_price: float | None = None
    token_budget: float | None = None


class MaxLoss(Section):
    max_loss: float


class ChoiceParams(TrainingParams):
    """The objective enters only here, so changing it repeats neither training nor the measuring of gains."""

    grpo: Prices
    choice: MaxLoss | None = None
    """Where there is no price or budget."""
    examples: int = Field(exclude=True)
    has_training: bool = Field(exclude=True)
    """These two are for estimates. The stage `gains` decides."""


class ChoiceStage(Stage[ChoiceParams]):
    """The model, edited to think only where that pays. After GRPO its checkpoint is named `grpo`."""

    keys = PipelineKeys
    trains = True
    tables = (CHOICES,)
    preview = Preview(GAINS, ["think_reward", "skip_reward", "think_tokens", "skip_tokens"], parent="gains")

    def plan(self, scope: Scope) -> Planned[ChoiceParams] | None:
        keys, model = scope.keys(PipelineKeys), model_so_far(scope)
        if not keys.choice:
            return None
        fields = training_fields(scope)
        if model is None:  # the edit alone trains no vision tower, and rounds no weights
            fields["tuning"] = keys.tuning.model_copy(update={"vision": False, "bits": None})
        prices = Prices(**{name: getattr(keys.grpo, name, None) for name in Prices.model_fields})
        params = ChoiceParams(
            **fields,
            grpo=prices,
            choice=MaxLoss(max_loss=keys.choice.max_loss) if prices == Prices() else None,
            examples=keys.choice.examples,
            has_training=model is not None,
        )
        parents = {"dataset": scope.nodes["dataset"], "model": model, "gains": scope.nodes["gains"]}
        return Planned(params, parents, [params.prompt.template], one_device=True)

    def run(self, job: Job[ChoiceParams]) -> Metrics:
        from ton_pipeline.choosing.editing import ChoiceEditor
        from ton_pipeline.choosing.objective import Objective, Price

        params, source, gains = job.params, model_of(job), GAINS.read(job.inputs["gains"])
        by_id = {example.example_id: example for example in examples_of(job)}
        examples, checkpoint = [by_id[row["example_id"]] for row in gains], "model" if params.has_training else "base"
        price = Price(params.grpo.think_price or 0, params.grpo.token_price or 0)
        objective = Objective(price, params.grpo.token_budget, params.choice.max_loss if params.choice else None)
        editor = ChoiceEditor(source, checkpoint, wording_of(job), examples, gains, job.progress)
        p_skips, metrics = editor.fit(objective, job.warn)
        editor.save(job.out / "model", as_adapter=params.tuning.method == "lora")
        CHOICES.write(job.out, [{**row, "p_skip": p_skip} for row, p_skip in zip(gains, p_skips, strict=True)])
        return {**metrics, **source.block_metric}

    def footprint(self, params: ChoiceParams) -> Footprint:
        return Footprint("choice", 8, trained=params.trained, probed=params.examples)

    def work(self, params: ChoiceParams, examples: list[Example]) -> float:
        return min(len(unseen_examples(examples, trained=params.has_training)), params.examples)


STAGE = ChoiceStage()
