"""Thought dropout: some thoughts become skips, so that SFT teaches both forms."""

import shutil

import numpy as np

from ton_pipeline.answers.completion import SKIP
from ton_pipeline.hashing import draw
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.stages.corpus import CORPUS, CorpusParams
from ton_pipeline.stages.pass_rates import PASS_RATES
from ton_pipeline.stages.thoughts import STYLE, THOUGHTS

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


def run(job: Job[CorpusParams]) -> Metrics:
    settings, thoughts, records = job.params.corpus, THOUGHTS.read(job.inputs["thoughts"]), []
    rates = [settings.dropout] * len(thoughts)
    if settings.adaptive:
        passes = {row["example_id"]: row["pass_rate"] for row in PASS_RATES.read(job.inputs["pass_rates"])}
        rates = adaptive_rates([passes[record["example_id"]] for record in thoughts], settings.dropout)
    for record, rate in zip(thoughts, rates, strict=True):
        thought = thought_dropout(record["example_id"], record["thought"], rate, job.params.seed)
        records.append({"example_id": record["example_id"], "thought": thought, "dropped": thought == SKIP})
    CORPUS.write(job.out, records)
    if (style := job.inputs["thoughts"].folder / STYLE).exists():
        shutil.copyfile(style, job.out / STYLE)
    job.progress("examples", len(records), len(records))
    skips = sum(record["dropped"] for record in records)
    return {"examples": len(records), "skips": skips, "skip_rate": skips / len(records)}
