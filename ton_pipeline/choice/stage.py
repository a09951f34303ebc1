"""The choice stage: fits a probe to the measured gains, and writes it into the model after GRPO."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from ton_pipeline.choice.edit import Edit, Editor
from ton_pipeline.choice.gains import MODES
from ton_pipeline.choice.objective import Labels, Price, price_for
from ton_pipeline.choice.probe import Probe
from ton_pipeline.dataset.examples import read_examples
from ton_pipeline.experiment.schema import Grpo
from ton_pipeline.job import Figures, Job
from ton_pipeline.modeling.packing import Row
from ton_pipeline.modeling.sequences import Prompt
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.prompts import wording_of
from ton_pipeline.store.tables import Record, read_table

COMPLETED, DIFFERENTIATED, CHECKED = 32, 8, 96
"""How many examples give the activations at other positions, the margin's gradient, and the check of the edit."""
SHARPNESS = 2.0
"""The margin for each unit of the probe's score. It keeps the edit's small errors from changing a decision."""
RIDGE = 0.01
"""Of the edit's fit to its target margins, against the features' variance."""
CORRECTIONS, CLOSE = 4, 0.15
"""The most tries at an edit, and the correction of a margin below which another is not worth making."""
AGREEING = 0.9


def run(job: Job) -> Figures:
    source, wording = ModelSource(job), wording_of(job)
    examples = {example.example_id: example for example in read_examples(job.project, job.inputs["dataset"])}
    gains = read_table(job.inputs["gains"], "gains")
    prompts = [source.prompter.prompt(examples[row["example_id"]], wording) for row in gains]

    editor = Editor(source)
    activations_LND, margin_N = editor.read(prompts, lambda done: job.progress("prompts", done, len(prompts)))
    rows = [row for n in _spread(len(gains), COMPLETED) for row in _rows(source.prompter, prompts[n], gains[n])]
    whitened_LND = editor.whiten(activations_LND, rows)
    products_NN = torch.stack([w @ a.double().T for w, a in zip(whitened_LND, activations_LND, strict=True)]).sum(0)
    numbers: dict[object, int] = {}
    image_N = torch.tensor([numbers.setdefault(prompt.images, len(numbers)) for prompt in prompts])

    score_N, figures = _fit(job, Probe.of(products_NN.cpu(), image_N), gains)
    edit, agreement = _write(editor, prompts, whitened_LND, products_NN.cpu(), margin_N, SHARPNESS * score_N)
    editor.save(edit, job.out / "model")
    if agreement < AGREEING:
        job.warn(
            f"The edited model follows its probe on only {agreement:.0%} of the examples, so it will choose less well "
            "than this stage's figures say. A model that knows both forms, from `corpus.dropout` near 0.5, edits best."
        )
    return {**figures, "agreement": agreement}


def _spread(total: int, most: int) -> list[int]:
    return sorted({n * total // most for n in range(most)})


def _rows(prompter: Prompter, prompt: Prompt, gain: Record) -> list[Row]:
    """Both completions as tokens again. A forced start keeps its own, which the text alone might not give."""
    rows = []
    for mode in MODES:
        forced = prompter.forcing.steer(mode)[0]
        rows.append(
            (prompt, forced + prompter.encode(gain[f"{mode}_completion"].removeprefix(prompter.decode(forced))))
        )
    return rows


def _fit(job: Job, probe: Probe, gains: list[Record]) -> tuple[Tensor, Figures]:
    """The probe's score of each example, and what its decisions come to under cross-validation."""
    grpo, labels = job.section(Grpo), Labels.of(gains)
    price, budget = Price(grpo.think_price or 0, grpo.token_price or 0), grpo.token_budget
    strength = probe.best_strength(labels.gain(labels.typical_price(price) if budget else price))

    def skips(at: Price) -> Tensor:
        return probe.held_out_scores(labels.gain(at), strength) > 0

    price = price_for(budget, labels, price, skips) if budget else price
    skips_N = skips(price)
    tokens = float(labels.tokens(skips_N).mean())
    if budget and tokens > budget:
        job.warn(
            f"No choice meets the budget of {budget:g} tokens: a skip alone takes {labels.skip_tokens_N.mean():.1f}. "
            "Raise `grpo.token_budget`."
        )
    elif skips_N.all() or not skips_N.any():
        job.warn(
            f"The model will {'skip' if skips_N.all() else 'think on'} everything. That is right if one mode is better "
            "everywhere at this price, which the table `gains` shows. If not, raise `choice.examples`."
        )
    hits = (row["skip_correct" if skip else "think_correct"] for row, skip in zip(gains, skips_N, strict=True))
    return probe.scores(labels.gain(price), strength), {
        "examples": len(gains),
        "token_price": price.token,
        "regularisation": strength,
        "accuracy": fmean(hits),
        "skip_rate": float(skips_N.double().mean()),
        "mean_tokens": tokens,
    }


def _write(
    editor: Editor,
    prompts: Sequence[Prompt],
    whitened_LND: Tensor,
    products_NN: Tensor,
    margin_N: Tensor,
    target_N: Tensor,
) -> tuple[Edit, float]:
    """An edit that moves each margin to its target, and the share of decisions that then agree with the targets'.

    The change to ask for is right to first order. So the edit is tried on a sample, and the straight line from what was
    asked to what came corrects the next try.
    """
    writes_LH = editor.directions([prompts[n] for n in _spread(len(prompts), DIFFERENTIATED)])
    spread = (products_NN.diag().mean() - products_NN.mean()).clamp(min=1e-9 * float(products_NN.mean()))
    ridged_NN = products_NN + RIDGE * spread * torch.eye(len(prompts))
    sample, wanted_N = _spread(len(prompts), CHECKED), target_N - margin_N
    asked_N, tries = wanted_N, []
    for _ in range(CORRECTIONS):
        dual_N = torch.linalg.solve(ridged_NN, asked_N).to(whitened_LND)
        edit = Edit((dual_N @ whitened_LND).float(), writes_LH)
        found_S = editor.margins([prompts[n] for n in sample], edit)
        agreement = float(((found_S > 0) == (target_N[sample] > 0)).double().mean())
        tries.append((agreement, -float((found_S - target_N[sample]).square().mean()), edit))
        came_S, asked_S = found_S - margin_N[sample], asked_N[sample]
        slope = float((torch.cov(torch.stack([asked_S, came_S]))[0, 1] + 0.01) / (asked_S.var() + 0.01))
        corrected_N = asked_S.mean() + (wanted_N - came_S.mean()) / min(max(slope, 0.5), 2)
        boundary = target_N.abs().argmin()  # only near the boundary does an error change a decision
        if agreement > AGREEING and abs(corrected_N[boundary] - asked_N[boundary]) < CLOSE:
            break
        asked_N = corrected_N
    agreement, _, edit = max(tries, key=lambda each: each[:2])
    return edit, agreement
