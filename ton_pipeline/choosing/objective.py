"""What the choice aims at: utility = reward - price of a thought - price of a token × tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ton_pipeline.runtime.store.tables import Record

HALVINGS = 12
TIE = 1e-6
"""Where the two modes have the same utility, a skip is better by this much."""


@dataclass(frozen=True)
class Price:
    thought: float = 0.0
    token: float = 0.0


@dataclass(frozen=True)
class Labels:
    """One entry for each of N examples."""

    think_reward_N: Tensor
    skip_reward_N: Tensor
    think_tokens_N: Tensor
    skip_tokens_N: Tensor

    @classmethod
    def of(cls, gains: Sequence[Record]) -> Self:
        columns = ("think_reward", "skip_reward", "think_tokens", "skip_tokens")
        return cls(*(torch.tensor([record[column] for record in gains], dtype=torch.float64) for column in columns))

    def gain(self, price: Price) -> Tensor:
        """The utility of thinking less that of skipping."""
        cost_N = price.thought + price.token * (self.think_tokens_N - self.skip_tokens_N)
        return self.think_reward_N - self.skip_reward_N - cost_N - TIE

    def tokens(self, skips_N: Tensor) -> Tensor:
        return torch.where(skips_N, self.skip_tokens_N, self.think_tokens_N)

    def typical_price(self, least: Price) -> Price:
        """A price of the right order: a thought of mean length costs half of what the choice changes on average."""
        stake = (self.think_reward_N - self.skip_reward_N).abs().mean()
        length = (self.think_tokens_N - self.skip_tokens_N).mean().clamp(min=1)
        return replace(least, token=max(least.token, float(stake / length / 2)))


def price_for(budget: float, labels: Labels, least: Price, skips: Callable[[Price], Tensor]) -> Price:
    """The lowest price of a token, from `least` up, at which the mean of tokens is within the budget, by bisection.

    `skips` gives the decisions at a price. The mean is raised by one standard error, to allow for unseen examples.
    Where even skipping everything is over the budget, the price is one at which no longer completion pays.
    """

    def meets(token: float) -> bool:
        tokens_N = labels.tokens(skips(replace(least, token=token)))
        return float(tokens_N.mean() + tokens_N.std(correction=0) / math.sqrt(len(tokens_N))) <= budget

    if meets(least.token):
        return least
    per_token_N = labels.gain(Price()).abs() / (labels.think_tokens_N - labels.skip_tokens_N).clamp(min=1)
    low, high = max(least.token, 1e-6), 2 * max(least.token, float(per_token_N.max()), 1e-6)
    for _ in range(HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if meets(middle) else (middle, high)
    return replace(least, token=high)
