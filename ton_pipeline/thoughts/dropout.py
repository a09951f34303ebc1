"""Thought dropout: some thoughts become skips, so that SFT teaches both forms."""

from collections.abc import Mapping

import numpy as np

from ton_pipeline.answers.completion import SKIP
from ton_pipeline.hashing import draw

FLOOR = 0.05
"""An adaptive rate stays this far from 0 and 1, so that GRPO finds both forms on any example."""


def thought_dropout(example_id: str, thought: str, rate: float, seed: int) -> str:
    """The draw depends on seed and example alone, so those dropped at one rate are dropped at every higher one."""
    return SKIP if draw("dropout", seed, example_id) < rate else thought.strip()


def adaptive_rates(pass_rates: list[float], mean: float) -> list[float]:
    """Each example's pass rate, shifted by the one amount that gives the mean rate asked for."""
    passes, bounds = np.array(pass_rates), (min(FLOOR, mean), max(1 - FLOOR, mean))
    shifts = np.linspace(-1, 1, 2001)
    shift = np.interp(mean, [(passes + each).clip(*bounds).mean() for each in shifts], shifts)
    return list((passes + shift).clip(*bounds))


def dropout_rates(example_ids: list[str], mean: float, pass_rates: Mapping[str, float] | None) -> dict[str, float]:
    """Each example's rate: the same for all, or with pass rates an adaptive one."""
    if pass_rates is None:
        return dict.fromkeys(example_ids, mean)
    return dict(zip(example_ids, adaptive_rates([pass_rates[name] for name in example_ids], mean), strict=True))
