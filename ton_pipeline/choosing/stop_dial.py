"""The threshold of the stop. A thought ends at its first point above it, so it is judged by whole thoughts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean

from ton_pipeline.choosing.thought import Point, Thought

Scored = tuple[Thought, Sequence[float]]
"""A thought, and the `p_stop` of each of its points."""


def sigmoid(score: float) -> float:
    return (1 + math.tanh(score / 2)) / 2


THRESHOLDS = [sigmoid(step / 20) for step in range(600, -61, -1)]
"""From the most careful down, evenly spaced in log-odds."""


@dataclass(frozen=True)
class Setting:
    threshold: float
    stop_rate: float
    loss: float
    mean_tokens: float


def cheapest_setting(scored: Sequence[Scored], max_loss: float, lowest: float, stray_tag_rate: float) -> Setting | None:
    """The threshold from `lowest` up that saves most within `max_loss`. None if no thought can be stopped within it.

    It is lowered until the loss first passes the limit, with one more thought counted as lost. As in conformal risk
    control, that allows for prompts that were not seen. A stop also costs the chance of a think tag in its reply.
    """
    thoughts = [thought for thought, _ in scored]

    def setting(threshold: float) -> Setting:
        stops = [thought.first_above(p_stops, threshold) for thought, p_stops in scored]
        losses = [stop.loss + stray_tag_rate for stop in stops if stop]
        loss = (sum(losses) + 1) / (len(stops) + 1)
        return Setting(threshold, len(losses) / len(stops), loss, mean_tokens(thoughts, stops))

    settings = (setting(threshold) for threshold in THRESHOLDS if threshold >= lowest)
    allowed = list(takewhile(lambda each: each.loss <= max_loss + 1e-9, settings))
    if not allowed or not allowed[-1].stop_rate:
        return None
    alike = [each for each in allowed if each.mean_tokens == allowed[-1].mean_tokens]
    return alike[len(alike) // 2]


def least_examples(max_loss: float) -> float:
    """With fewer, the one thought that is counted as lost is over the limit alone."""
    return math.ceil(1 / max_loss - 1 - 1e-9) if max_loss else math.inf


def mean_tokens(thoughts: Sequence[Thought], stops: Sequence[Point | None]) -> float:
    """An estimate: after a stop, the reply is taken to be as long as after the whole thought.

    For a completion that was cut off, it is taken to be of the mean length.
    """
    usual = fmean([thought.reply_tokens for thought in thoughts if not thought.truncated] or [0])
    return fmean(
        thought.thought_tokens(stop) + (usual if stop and thought.truncated else thought.reply_tokens)
        for thought, stop in zip(thoughts, stops, strict=True)
    )
