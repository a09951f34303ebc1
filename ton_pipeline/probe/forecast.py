"""What the base model's answers on a sample say about training."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np

from ton_pipeline.data.examples import subject_of
from ton_pipeline.example import Example
from ton_pipeline.results.warehouse.verdicts import verdicts

FLOOR = 0.2
"""A model that is right less often than this in both ways shows nothing about the task."""
MOST_VALUES = 8
Finding = Literal["helps", "never_think", "too_weak", "untaught", "too_few"]


@dataclass(frozen=True)
class Way:
    """The base model on one example, with or without thinking."""

    correct: bool
    tokens: int
    taught_tokens: int
    """Of the completion that SFT would teach for this way."""


@dataclass(frozen=True)
class Answered:
    example: Example
    prompt_tokens: int
    think: Way
    skip: Way


@dataclass(frozen=True)
class Probed:
    sample: list[Answered]
    outside_thoughts: bool
    seconds: dict[str, float] | None
    """For each asset that is still to be computed. None where the run cannot be rehearsed on one device."""


@dataclass(frozen=True)
class Saving:
    """Shares, against a trained model that always thinks."""

    skips: float
    output_tokens: float
    all_tokens: float


@dataclass(frozen=True)
class Forecast:
    finding: Finding
    gain: float
    gain_low: float
    gain_high: float
    cautious: Saving
    """It skips only where the base model is right without thinking."""
    bold: Saving
    """It thinks only where the base model is right by thinking alone."""
    never_think: Saving


def forecast(sample: Sequence[Answered], margin: float, *, outside_thoughts: bool) -> Forecast:
    """With `outside_thoughts`, from the data or a teacher, SFT can teach reasoning that the base model lacks."""
    groups: dict[object, list[Answered]] = defaultdict(list)
    for each in sample:
        groups[subject_of(each.example)].append(each)
    counts = [np.sum([(each.think.correct, each.skip.correct, 1) for each in group], 0) for group in groups.values()]
    think_I, skip_I, asked_I = np.array(counts, float).T
    (compared,) = verdicts(np.stack([think_I, skip_I]), asked_I, margin, [(0, 1)])
    low, high, direct = compared["difference_low"], compared["difference_high"], compared["baseline_accuracy"]
    finding: Finding
    if low > 0:
        finding = "helps"
    elif max(compared["accuracy"], direct) < FLOOR:
        finding = "too_weak"
    elif outside_thoughts and direct < 1 - margin:
        finding = "untaught"
    else:
        finding = "never_think" if high < margin else "too_few"
    return Forecast(
        finding,
        compared["difference"],
        low,
        high,
        _saving(sample, lambda each: each.skip.correct),
        _saving(sample, lambda each: each.skip.correct or not each.think.correct),
        _saving(sample, lambda _: True),
    )


def _saving(sample: Sequence[Answered], skips: Callable[[Answered], bool]) -> Saving:
    saved = sum(each.think.taught_tokens - each.skip.taught_tokens for each in sample if skips(each))
    output, prompts = sum(each.think.taught_tokens for each in sample), sum(each.prompt_tokens for each in sample)
    return Saving(fmean(map(skips, sample)), saved / output, saved / (output + prompts))


def slices(sample: Sequence[Answered]) -> list[tuple[str, str, int, float, float]]:
    """For each column with a few values that recur: a value, its rows, and their accuracy without and with thinking."""
    columns: dict[str, dict[str, list[Answered]]] = defaultdict(lambda: defaultdict(list))
    for each in sample:
        for name, value in {"kind": each.example.kind, **each.example.columns}.items():
            columns[name]["" if value is None else str(value)].append(each)
    return [
        (name, value, len(rows), fmean(row.skip.correct for row in rows), fmean(row.think.correct for row in rows))
        for name, values in columns.items()
        if 1 < len(values) <= min(MOST_VALUES, len(sample) / 2)
        for value, rows in sorted(values.items())
    ]
