"""The keys under `choice`."""

from typing import Annotated

from pydantic import Field

from ton_pipeline.runtime.experiment.section import Section


class Choice(Section):
    """Fits the choice of when to think. `choice: {}` turns it on, and so does a price or budget under `grpo`."""

    max_loss: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """Without a price or budget, it spends the fewest tokens that keep accuracy within this much of always thinking."""
    examples: Annotated[int, Field(ge=2, le=4096)] = 1024
    """The most held-out examples on which a thought's gain is measured."""
