"""The keys under `choice`."""

from typing import Annotated

from pydantic import Field

from ton_pipeline.runtime.experiment.section import Section


class Choice(Section):
    """Fits the choice of when to think. `choice: {}` turns it on, and so does a price or budget under `grpo`."""

    max_loss: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """Without a price or budget, it spends the fewest tokens that keep accuracy within this much of thinking in full.
    On a row with no gold, any change of the answer counts as a loss."""
    examples: Annotated[int, Field(ge=2, le=4096)] = 1024
    """The most held-out examples on which it is fitted."""
    stop: bool | None = None
    """The model also learns to end a thought once its answer has settled. By default it does if `model` already thinks
    and there is no price or budget."""
    alternatives: bool = True
    """Where an untrained model learns to stop, also measure a fixed cap, its no-think switch and "be brief"."""
