"""The keys under `choice`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ton_pipeline.runtime.experiment.section import Section
from ton_pipeline.training.grpo.settings import GrpoKeys
from ton_pipeline.training.settings import MAX_RANK


class Choice(Section):
    """Fits the choice after GRPO. `choice: {}` turns it on, and so do `grpo.token_price` and `grpo.token_budget`."""

    examples: Annotated[int, Field(ge=2, le=4096)] = 1024
    """The most training examples on which a thought's gain is measured."""


class ChoiceKeys(GrpoKeys):
    choice: Choice | None = None

    @model_validator(mode="after")
    def _choice_has_a_price(self) -> Self:
        if self.choice is None and self.grpo and (self.grpo.token_price is not None or self.grpo.token_budget):
            self.choice = Choice()
        if self.choice and not (self.grpo and self.grpo.price_key()):
            raise ValueError(
                "`choice` needs a price to train towards. Set `grpo.think_price`, `grpo.token_price` or "
                "`grpo.token_budget` beside it, or move `choice` into the arms that have one."
            )
        if self.choice and self.tuning.method == "lora" and self.tuning.rank == MAX_RANK:
            raise ValueError(f"`choice` adds one to the LoRA rank. Make `tuning.rank` at most {MAX_RANK - 1}.")
        return self
