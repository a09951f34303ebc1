"""What the choice is trained towards: utility = reward - price of a thought - price of a token × tokens.

Arrays have one entry for each of N labelled examples. An example's margin is the logit of a skip's first token less
the highest other logit, so greedy decoding skips where it is positive.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ton_pipeline.store.tables import Record

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
BEYOND = 1.0
"""How far outside all margins a threshold lies that sends every example the same way."""


@dataclass(frozen=True)
class Price:
    thought: float = 0.0
    token: float = 0.0


@dataclass(frozen=True)
class Labels:
    think_reward_N: Floats
    skip_reward_N: Floats
    think_tokens_N: Floats
    skip_tokens_N: Floats

    @classmethod
    def of(cls, gains: Sequence[Record]) -> Self:
        columns = ("think_reward", "skip_reward", "think_tokens", "skip_tokens")
        return cls(*(np.array([record[column] for record in gains], dtype=float) for column in columns))

    def gain(self, price: Price) -> Floats:
        """The utility of thinking less that of skipping."""
        cost_N = price.thought + price.token * (self.think_tokens_N - self.skip_tokens_N)
        return self.think_reward_N - self.skip_reward_N - cost_N

    def tokens(self, skips_N: Flags) -> Floats:
        return np.where(skips_N, self.skip_tokens_N, self.think_tokens_N)

    def utility(self, skips_N: Flags, price: Price) -> float:
        reward_N = np.where(skips_N, self.skip_reward_N, self.think_reward_N - price.thought)
        return float((reward_N - price.token * self.tokens(skips_N)).mean())


def balanced_batch(gain_N: Floats, size: int, rng: np.random.Generator) -> tuple[list[int], float]:
    """Half from where thinking pays and half from where it does not, each in proportion to the size of its gain.

    Also returns log(total gain of skipping / total gain of thinking), by which that tilts the odds of a skip.
    In plain random batches most of the gradient would move the overall skip rate, and not tell the two sides apart.
    Where one mode is better everywhere, the whole batch is of that side.
    """
    sides = [weight_N for weight_N in ((-gain_N).clip(min=0), gain_N.clip(min=0)) if weight_N.any()]
    batch = [
        int(index)
        for weight_N in sides
        for index in rng.choice(len(gain_N), size // len(sides), p=weight_N / weight_N.sum())
    ]
    return batch, math.log(sides[0].sum() / sides[1].sum()) if len(sides) == 2 else 0.0


@dataclass(frozen=True)
class Budget:
    """A limit on the mean of completion tokens. `least` is the price that holds even where the budget is ample."""

    tokens: float
    least: Price

    def first_price(self, labels: Labels) -> Price:
        """A price of the right order: a thought of mean length costs half of what the choice changes on average."""
        stake = np.abs(labels.think_reward_N - labels.skip_reward_N).mean()
        length = (labels.think_tokens_N - labels.skip_tokens_N).mean()
        return self._price(float(max(stake, 0.01) / max(length, 1) / 2))

    def next_price(self, price: Price, spent: float) -> Price:
        """Dearer when the model spends too much and cheaper when it has room, by at most a factor of two."""
        return self._price(price.token * min(max((spent / self.tokens) ** 2, 0.5), 2))

    def excess(self, labels: Labels, skips_N: Flags) -> float:
        """By how much the mean is over the budget. It is raised by one standard error, for the examples to come."""
        tokens_N = labels.tokens(skips_N)
        return max(0.0, float(tokens_N.mean() + tokens_N.std() / math.sqrt(len(tokens_N))) - self.tokens)

    def merit(self, labels: Labels, skips_N: Flags) -> tuple[float, ...]:
        """Higher is better: first within the budget, then of more utility, then cheaper."""
        utility = round(labels.utility(skips_N, self.least), 9)
        return -self.excess(labels, skips_N), utility, -float(labels.tokens(skips_N).mean())

    def threshold(self, labels: Labels, margin_N: Floats) -> float:
        """The margin above which it is best to skip. It lies midway between two examples."""
        levels = np.unique(margin_N)
        candidates = [levels[0] - BEYOND, *(levels[:-1] + levels[1:]) / 2, levels[-1] + BEYOND]
        return float(max(candidates, key=lambda threshold: self.merit(labels, margin_N > threshold)))

    def _price(self, token: float) -> Price:
        return replace(self.least, token=max(token, self.least.token))
