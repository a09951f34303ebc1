"""The choice stage: the model learns where a thought pays, by replaying the measured gains in balanced batches."""

import gc
import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from ton_pipeline.choice.adapter import ChoiceAdapter, choice_loss, fold_in
from ton_pipeline.choice.gains import MODES
from ton_pipeline.choice.objective import Budget, Flags, Floats, Labels, Price, balanced_batch
from ton_pipeline.dataset.examples import read_examples
from ton_pipeline.errors import TonError
from ton_pipeline.experiment.schema import Choice, Grpo
from ton_pipeline.job import Figures, Job
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.prompter import Ids, Prompt
from ton_pipeline.prompts import wording_of
from ton_pipeline.store.tables import Record, read_table, write_table

CHECKS = 5
"""How often in a run the held-out examples are measured."""
SHIFTS = 4
"""The most tries at moving the threshold onto a budget."""
HELD_EVERY = 4
"""Of this many prompts in a batch, one has its two completions held by the KL term."""


@dataclass(frozen=True)
class _Part:
    gains: list[Record]
    labels: Labels
    prompts: list[Prompt]
    completions: list[list[Ids]]
    """Each example's thought and skip."""

    def metrics(self, skips_N: Flags) -> Record:
        hits = (
            row["skip_correct" if skips else "think_correct"] for row, skips in zip(self.gains, skips_N, strict=True)
        )
        return {
            "accuracy": fmean(hits),
            "skip_rate": float(skips_N.mean()),
            "mean_tokens": float(self.labels.tokens(skips_N).mean()),
        }


@dataclass(frozen=True)
class _Checkpoint:
    step: int
    price: Price
    margin_N: Floats
    weights: list[torch.Tensor]


def run(job: Job) -> Figures:
    source = ModelSource(job)
    with tempfile.TemporaryDirectory(dir=job.out) as adapter:
        figures = _make_adapter(source, Path(adapter))
        gc.collect()  # the trained copy of the model makes room for the one that is saved
        fold_in(source, Path(adapter), job.out / "model")
    return figures


def _make_adapter(source: ModelSource, folder: Path) -> Figures:
    job, grpo = source.job, source.job.section(Grpo)
    training, held_out = _parts(source)
    price = Price(grpo.think_price or 0, grpo.token_price or 0)
    budget = Budget(grpo.token_budget, price) if grpo.token_budget else None
    adapter = ChoiceAdapter(source, job.params["seed"], job.placement["examples_per_pass"])
    best, steps = _train(
        job, adapter, training, held_out, budget.first_price(training.labels) if budget else price, budget
    )
    adapter.restore(best.weights)
    skips_N = (_meet_budget(adapter, held_out, budget, best.margin_N) if budget else best.margin_N) > 0
    adapter.save(folder)
    write_table(job.out, "steps", steps)
    write_table(job.out, "timings", steps)

    metrics = held_out.metrics(skips_N)
    if budget and metrics["mean_tokens"] > budget.tokens:
        job.warn(
            f"The model writes {metrics['mean_tokens']:.1f} tokens on held-out examples, which is over the budget of "
            f"{budget.tokens:g}. A skip alone takes {held_out.labels.skip_tokens_N.mean():.1f}. "
            "Raise `grpo.token_budget`, or `choice.steps` if it is above that."
        )
    elif skips_N.all() or not skips_N.any():
        job.warn(
            f"The model {'skips' if skips_N.all() else 'thinks on'} every held-out example. That is right if one mode "
            "is better everywhere at this price, which the table `gains` shows. If not, raise `choice.steps`."
        )
    return {"steps": len(steps), "kept_step": best.step, "token_price": best.price.token, **metrics}


def _parts(source: ModelSource) -> tuple[_Part, _Part]:
    job, prompter, wording = source.job, source.prompter, wording_of(source.job)
    examples = {example.example_id: example for example in read_examples(job.project, job.inputs["dataset"])}
    gains = read_table(job.inputs["gains"], "gains")

    def part(*, held_out: bool) -> _Part:
        rows = [row for row in gains if row["held_out"] == held_out]
        prompts = [prompter.prompt(examples[row["example_id"]], wording) for row in rows]
        # The cut takes the end token off a completion that was truncated.
        completions = [
            [prompter.target(row[f"{mode}_completion"].lstrip())[: row[f"{mode}_tokens"]] for mode in MODES]
            for row in rows
        ]
        return _Part(rows, Labels.of(rows), prompts, completions)

    return part(held_out=False), part(held_out=True)


def _train(
    job: Job, adapter: ChoiceAdapter, training: _Part, held_out: _Part, price: Price, budget: Budget | None
) -> tuple[_Checkpoint, list[Record]]:
    """The checkpoint that does best on the held-out examples, since replayed labels can be learned by heart."""
    settings, rng = job.section(Choice), np.random.default_rng(job.params["seed"])
    optimizer = torch.optim.Adam(adapter.weights, settings.learning_rate)
    checks = {math.ceil(settings.steps * n / CHECKS) for n in range(1, CHECKS + 1)}
    kept: list[_Checkpoint] = []
    steps: list[Record] = []

    def merit(checkpoint: _Checkpoint) -> tuple[float, ...]:
        labels, margin_N = held_out.labels, checkpoint.margin_N
        if budget:
            return *budget.merit(labels, margin_N > budget.threshold(labels, margin_N)), checkpoint.step
        return round(labels.utility(margin_N > 0, checkpoint.price), 9), checkpoint.step

    job.progress("steps", 0, settings.steps)
    for step in range(1, settings.steps + 1):
        since = time.monotonic()
        # The rate falls to zero over the second half, so that the overall skip rate comes to rest.
        optimizer.param_groups[0]["lr"] = settings.learning_rate * min(1, 2 * (1 - (step - 1) / settings.steps))
        record = {"step": step, **_replay(adapter, training, price, settings.batch_size, rng)}
        norm = torch.nn.utils.clip_grad_norm_(adapter.weights, 1.0)
        if not math.isfinite(record["loss"] + float(norm)):
            raise TonError(f"The loss or its gradient is not finite at step {step}. Lower `choice.learning_rate`.")
        optimizer.step()
        if step in checks:
            margin_N = adapter.margins(held_out.prompts)
            record |= held_out.metrics(margin_N > 0) | {"reward": held_out.labels.utility(margin_N > 0, price)}
            kept = [max([*kept, _Checkpoint(step, price, margin_N, adapter.snapshot())], key=merit)]
            price = budget.next_price(price, record["mean_tokens"]) if budget else price
        steps.append({**record, "seconds": time.monotonic() - since})
        job.progress("steps", step, settings.steps, f"loss {record['loss']:.2f}")
    return kept[0], steps


def _replay(adapter: ChoiceAdapter, training: _Part, price: Price, size: int, rng: np.random.Generator) -> Record:
    """Sets the gradient of one batch, and returns its loss. Where no gain differs from zero, there is neither."""
    gain_N = training.labels.gain(price)
    batch, tilt = balanced_batch(gain_N, size, rng)
    skip_pays_B = torch.from_numpy(gain_N[batch] < 0)
    prompts = [training.prompts[index] for index in batch]
    loss = adapter.backward(prompts, lambda log_odds_B, part: choice_loss(log_odds_B, skip_pays_B[part], tilt))
    kl = adapter.hold([(training.prompts[i], ids) for i in batch[::HELD_EVERY] for ids in training.completions[i]])
    return {"loss": loss + kl, "kl": kl}


def _meet_budget(adapter: ChoiceAdapter, held_out: _Part, budget: Budget, margin_N: Floats) -> Floats:
    """Moves the best threshold to a margin of zero, where greedy decoding takes it, and returns the new margins.

    A price alone cannot meet every budget: examples with the same gain all change sides at the same price.
    """
    labels, tried = held_out.labels, [(margin_N, adapter.snapshot())]
    for _ in range(SHIFTS):
        threshold = budget.threshold(labels, margin_N)
        if np.array_equal(margin_N > threshold, margin_N > 0):
            break
        nearest = np.abs(margin_N - threshold).argsort()[:8]
        adapter.shift([held_out.prompts[index] for index in nearest], -threshold)
        margin_N = adapter.margins(held_out.prompts)
        tried.append((margin_N, adapter.snapshot()))
    margin_N, weights = max(tried, key=lambda each: budget.merit(labels, each[0] > 0))
    adapter.restore(weights)
    return margin_N
