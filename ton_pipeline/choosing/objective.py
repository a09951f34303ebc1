"""What the choice aims at: a price on thinking, a budget of tokens, or a largest loss of accuracy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ton_pipeline.runtime.store.tables import Record

HALVINGS = 12
BEYOND = 2.0
"""How far a threshold lies outside all scores, where the model is always to think or always to skip."""
TIE = 1e-6
"""Where the two modes have the same utility, a skip is better by this much."""


@dataclass(frozen=True)
class Price:
    """utility = reward - `thought` × [it thinks] - `token` × output tokens"""

    thought: float = 0.0
    token: float = 0.0


@dataclass(frozen=True)
class Objective:
    price: Price = Price()
    budget: float | None = None
    """The mean of output tokens. The price of a token is raised to meet it."""
    max_loss: float | None = None
    """The accuracy that may be lost against always thinking. It takes the place of the other two."""


@dataclass(frozen=True)
class Outcomes:
    """What came of each of N examples, forced to think and forced to skip."""

    think_reward_N: Tensor
    skip_reward_N: Tensor
    think_tokens_N: Tensor
    skip_tokens_N: Tensor
    think_correct_N: Tensor
    skip_correct_N: Tensor

    @classmethod
    def of(cls, gains: Sequence[Record]) -> Self:
        columns = ("think_reward", "skip_reward", "think_tokens", "skip_tokens", "think_correct", "skip_correct")
        return cls(*(torch.tensor([record[column] for record in gains], dtype=torch.float64) for column in columns))

    def gain(self, price: Price) -> Tensor:
        """The utility of thinking less that of skipping."""
        cost_N = price.thought + price.token * (self.think_tokens_N - self.skip_tokens_N)
        return self.think_reward_N - self.skip_reward_N - cost_N - TIE

    def tokens(self, skips_N: Tensor) -> Tensor:
        return torch.where(skips_N, self.skip_tokens_N, self.think_tokens_N)

    def correct(self, skips_N: Tensor) -> Tensor:
        return torch.where(skips_N, self.skip_correct_N, self.think_correct_N)

    def typical_price(self, least: Price) -> Price:
        """A price of the right order: a thought of mean length costs half of what the choice changes on average."""
        stake = (self.think_reward_N - self.skip_reward_N).abs().mean()
        length = (self.think_tokens_N - self.skip_tokens_N).mean().clamp(min=1)
        return replace(least, token=max(least.token, float(stake / length / 2)))


def price_for(budget: float, outcomes: Outcomes, least: Price, skips: Callable[[Price], Tensor]) -> Price:
    """The lowest price of a token, from `least` up, at which the mean of tokens is within the budget, by bisection.

    `skips` gives the decisions at a price. The mean is raised by one standard error, to allow for unseen examples.
    Where even skipping everything is over the budget, the price is one at which no longer completion pays.
    """

    def meets(token: float) -> bool:
        tokens_N = outcomes.tokens(skips(replace(least, token=token)))
        return float(tokens_N.mean() + tokens_N.std(correction=0) / math.sqrt(len(tokens_N))) <= budget

    if meets(least.token):
        return least
    per_token_N = outcomes.gain(Price()).abs() / (outcomes.think_tokens_N - outcomes.skip_tokens_N).clamp(min=1)
    low, high = max(least.token, 1e-6), 2 * max(least.token, float(per_token_N.max()), 1e-6)
    for _ in range(HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if meets(middle) else (middle, high)
    return replace(least, token=high)


def cheapest_threshold(score_N: Tensor, outcomes: Outcomes, max_loss: float, spoils_N: Tensor) -> float:
    """The threshold that spends the fewest tokens within `max_loss` of always thinking, where higher scores skip.

    It lies midway between two scores. Always thinking loses nothing, so there is always one. `spoils_N` marks where
    only the skip is malformed. The share of those is held to `max_loss` too, or a model that has not learned to skip
    would save tokens by writing nonsense wherever its thought is wrong.
    """
    levels_K = score_N.unique().flip(0)
    between = (levels_K[:-1] + levels_K[1:]) / 2
    thresholds_K = torch.cat([levels_K[:1] + BEYOND, between, levels_K[-1:] - BEYOND])
    skips_KN = score_N > thresholds_K[:, None]
    loss_K = outcomes.think_correct_N.mean() - outcomes.correct(skips_KN).mean(1)
    loss_K = loss_K.maximum((skips_KN & spoils_N).double().mean(1))
    tokens_K = outcomes.tokens(skips_KN).mean(1).masked_fill(loss_K > max_loss + TIE, torch.inf)
    return float(thresholds_K[tokens_K.argmin()])
