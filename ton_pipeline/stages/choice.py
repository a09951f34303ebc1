"""The stage `choice`."""

from typing import TYPE_CHECKING

from pydantic import Field

from ton_pipeline.choosing.sample import unseen_examples
from ton_pipeline.example import Example
from ton_pipeline.hashing import digest
from ton_pipeline.runtime.experiment.section import Section, unset
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Stage
from ton_pipeline.runtime.store.tables import INT, REAL, TEXT, Table
from ton_pipeline.stages.gains import GAINS
from ton_pipeline.stages.inputs import examples_of, model_of, wording_of
from ton_pipeline.stages.keys import PipelineKeys
from ton_pipeline.stages.params import TrainingParams, training_fields
from ton_pipeline.stages.stopping import model_so_far
from ton_pipeline.stages.stops import read_thoughts

if TYPE_CHECKING:
    from ton_pipeline.choosing.activations import Model
    from ton_pipeline.choosing.slot import Slot
    from ton_pipeline.models.loading import ModelSource

CHOICES = Table(
    "choices",
    {"example_id": TEXT, "p_skip": REAL},
    name="choices",
    description="Each example of `gains`, with the `p_skip` that a choice fitted without that example gives it.",
)
STOP_SCORES = Table(
    "stop_scores",
    {"example_id": TEXT, "paragraph": INT, "p_stop": REAL},
    name="stop_scores",
    description="Each row of `stops`, with the `p_stop` that a stop fitted without that thought gives it.",
)


class Prices(Section):
    think_price: float | None = None
    token_price: float | None = None
    token_budget: float | None = None


class MaxLoss(Section):
    max_loss: float
    stop: bool | None = Field(default=None, exclude_if=unset)


class ChoiceParams(TrainingParams):
    """The objective enters only here, so changing it repeats neither training nor any measuring."""

    grpo: Prices
    choice: MaxLoss | None = None
    """Where there is no price or budget, or the model learns to stop."""
    examples: int = Field(exclude=True)
    has_training: bool = Field(exclude=True)
    """These two are for estimates. The stages `gains` and `stops` decide."""


class ChoiceStage(Stage[ChoiceParams]):
    """The model, edited to think only where and as long as that pays. After GRPO its checkpoint is named `grpo`."""

    version = 2
    keys = PipelineKeys
    trains = True
    tables = (CHOICES, STOP_SCORES)

    def plan(self, scope: Scope) -> Planned[ChoiceParams] | None:
        keys, model = scope.keys(PipelineKeys), model_so_far(scope)
        if not keys.choice:
            return None
        fields = training_fields(scope)
        if model is None:  # the edit alone trains no vision tower, and rounds no weights
            fields["tuning"] = keys.tuning.model_copy(update={"vision": False, "bits": None})
        prices = Prices(**{name: getattr(keys.grpo, name, None) for name in Prices.model_fields})
        measured = {name: scope.nodes.get(name) for name in ("gains", "stops")}
        max_loss = MaxLoss(max_loss=keys.choice.max_loss, stop=True if measured["stops"] else None)
        params = ChoiceParams(
            **fields,
            grpo=prices,
            choice=max_loss if prices == Prices() or max_loss.stop else None,
            examples=keys.choice.examples,
            has_training=model is not None,
        )
        parents = {"dataset": scope.nodes["dataset"], "model": model, **measured}
        return Planned(params, parents, [params.prompt.template], one_device=True)

    def run(self, job: Job[ChoiceParams]) -> Metrics:
        from ton_pipeline.choosing.adapter import save_as_adapter

        params, source, folder = job.params, model_of(job), job.out / "model"
        checkpoint = "model" if params.has_training else "base"
        model = source.runnable(source.load(checkpoint).eval().requires_grad_(False), checkpoint)
        slots: list[Slot] = []
        metrics = _fit_stop(job, source, model, slots) if "stops" in job.inputs else {}
        if "gains" in job.inputs:
            metrics |= _fit_skip(job, source, model, slots, spent=metrics.get("stop_loss", 0.0))
        if params.tuning.method == "lora":
            earlier = source.saved(checkpoint) if params.has_training else None
            save_as_adapter(slots, model.model, params.model, earlier, folder)
        else:
            model.model.save_pretrained(folder)
        source.prompter.processor.save_pretrained(folder)
        return {**metrics, **source.block_metric}

    def footprint(self, params: ChoiceParams) -> Footprint:
        return Footprint("choice", 8, trained=params.trained, probed=params.examples)

    def work(self, params: ChoiceParams, examples: list[Example]) -> float:
        return min(len(unseen_examples(examples, trained=params.has_training)), params.examples)


def _fit_stop(job: Job[ChoiceParams], source: "ModelSource", model: "Model", slots: "list[Slot]") -> Metrics:
    """Adds its neuron to `slots`. Where the skip is held to `max_loss` too, the stop may take half of that."""
    from ton_pipeline.choosing.stop_editor import StopEditor

    params, stops = job.params, job.inputs["stops"]
    assert params.choice
    examples = {example.example_id: example for example in examples_of(job)}
    folder = job.project.cache / "activations" / digest(stops.key, stops.content, params.version)
    editor = StopEditor(model, source.prompter, wording_of(job), examples, read_thoughts(stops), folder, job.progress)
    is_shared = "gains" in job.inputs and params.grpo == Prices()
    scores, metrics = editor.fit(params.choice.max_loss / (2 if is_shared else 1), job.warn)
    STOP_SCORES.write(job.out, scores)
    slots.append(editor.slot)
    return metrics


def _fit_skip(
    job: Job[ChoiceParams], source: "ModelSource", model: "Model", slots: "list[Slot]", spent: float
) -> Metrics:
    """Adds its neuron to `slots`. `spent` is the part of `max_loss` that the stop has taken."""
    from ton_pipeline.choosing.objective import Objective, Price
    from ton_pipeline.choosing.skip_editor import SkipEditor

    params, prices, gains = job.params, job.params.grpo, GAINS.read(job.inputs["gains"])
    by_id = {example.example_id: example for example in examples_of(job)}
    examples = [by_id[row["example_id"]] for row in gains]
    max_loss = params.choice.max_loss - max(0.0, spent) if params.choice and prices == Prices() else None
    objective = Objective(Price(prices.think_price or 0, prices.token_price or 0), prices.token_budget, max_loss)
    editor = SkipEditor(model, source.prompter, wording_of(job), examples, gains, job.progress, slots)
    p_skips, metrics = editor.fit(objective, job.warn)
    CHOICES.write(job.out, [{**row, "p_skip": p_skip} for row, p_skip in zip(gains, p_skips, strict=True)])
    slots.append(editor.slot)
    return metrics


STAGE = ChoiceStage()
