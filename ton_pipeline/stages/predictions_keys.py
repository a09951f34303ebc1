"""The keys under `evaluate`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ton_pipeline.runtime.experiment.section import MEMORY_ONLY, Count, Section
from ton_pipeline.runtime.experiment.settings import EngineName
from ton_pipeline.stages.scores_keys import ScoresKeys
from ton_pipeline.training.grpo.settings import GrpoKeys

Mode = Literal["auto", "think", "skip"]
Checkpoint = Literal["base", "sft", "grpo"]


class Evaluate(Section):
    engine: EngineName = "auto"
    """What writes the completions."""
    checkpoints: Annotated[list[Checkpoint], Field(min_length=1)] = ["base", "sft", "grpo"]
    """Which checkpoints to evaluate, of those that the arm has."""
    modes: Annotated[list[Mode], Field(min_length=1)] = ["auto", "think", "skip"]
    """`auto` lets the model choose. `think` and `skip` force the choice."""
    direct: bool = True
    """Also ask a base model that does not already think for the answer alone. It appears as the mode `direct`."""
    splits: Annotated[list[str], Field(min_length=1)] | None = None
    """By default every split but `train`."""
    max_tokens: Count = 512
    """The longest completion. One that is cut off is marked `truncated`."""
    batch_size: Annotated[Count, MEMORY_ONLY] = 32
    """Examples that the transformers engine decodes together."""
    timed: Annotated[int, Field(ge=0)] = 20
    """Examples on which the last checkpoint's latency is measured, one request at a time."""


class PredictionsKeys(ScoresKeys, GrpoKeys):
    evaluate: Evaluate = Evaluate()

    @model_validator(mode="after")
    def _evaluates_something(self) -> Self:
        if not self.checkpoints():
            raise ValueError("`evaluate.checkpoints` names only stages that are `null` here. Add `base`.")
        return self

    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that exist and are to be evaluated."""
        present: dict[Checkpoint, object] = {"base": True, "sft": self.sft, "grpo": self.grpo}
        return [name for name, stage in present.items() if stage and name in self.evaluate.checkpoints]
