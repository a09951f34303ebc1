"""The choice stage: fits a probe to the measured gains, and writes it into the model after GRPO."""

from statistics import fmean

import torch
from torch import Tensor

from ton_pipeline.choosing import activations as states
from ton_pipeline.choosing.neuron import Neuron
from ton_pipeline.choosing.objective import Labels, Price, price_for
from ton_pipeline.choosing.probe import Probe
from ton_pipeline.data.examples import read_examples, subject_of
from ton_pipeline.models.loading import is_adapter
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.packing import Row
from ton_pipeline.packed.sequences import Prompt
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.stages.choice import ChoiceParams
from ton_pipeline.stages.gains import GAINS, MODES
from ton_pipeline.stages.inputs import model_of, wording_of

COMPLETED, CHECKED = 48, 16
"""The examples whose completions show the neuron where to stay shut, and the further ones on which that is checked."""
SHARPNESS = 2.0
"""The margin for each unit of the probe's score. It keeps the model's own leaning from changing a decision."""
AGREEING, UNCHANGED = 0.85, 0.995


def run(job: Job[ChoiceParams]) -> Metrics:
    source, wording = model_of(job), wording_of(job)
    examples = {example.example_id: example for example in read_examples(job.project, job.inputs["dataset"])}
    gains, prompter = GAINS.read(job.inputs["gains"]), source.prompter
    prompts = [prompter.prompt(examples[row["example_id"]], wording) for row in gains]
    model, opening = source.runnable(source.load("grpo").eval().requires_grad_(False), "grpo"), prompter.forcing.opening

    def others(sample: list[int], *, with_prompts: bool) -> Tensor:
        rows = [row for n in sample for row in _rows(prompter, prompts[n], gains[n])]
        return states.elsewhere(model, rows, opening, with_prompts=with_prompts)

    deciding = states.at_decision(model, prompts, opening, lambda done: job.progress("prompts", done, len(prompts)))
    sample = sorted({n * len(gains) // (COMPLETED + CHECKED) for n in range(COMPLETED + CHECKED)})
    checked = sample[:: 1 + COMPLETED // CHECKED]
    shut_TH = others([n for n in sample if n not in checked], with_prompts=True)
    checked_TH = others(checked, with_prompts=False)
    neuron = Neuron(states.last_layer(model, opening), prompter.forcing.skip[len(opening)], deciding.hidden_NH, shut_TH)

    numbers: dict[object, int] = {}
    image_N = torch.tensor([numbers.setdefault(subject_of(examples[row["example_id"]]), len(numbers)) for row in gains])
    score_N, metrics = _fit(job, Probe.of(deciding.gathered_LND, image_N), neuron, gains)
    neuron.write(SHARPNESS * score_N)
    agreement = float((score_N.abs() * ((neuron.margins() > 0) == (score_N > 0))).sum() / score_N.abs().sum())
    unchanged = neuron.unchanged(checked_TH)
    if agreement < AGREEING or unchanged < UNCHANGED:
        job.warn(
            f"The edited model follows its probe on {agreement:.0%} of the examples, and keeps {unchanged:.1%} of its "
            "other tokens. It may do less well than this stage's metrics say, so go by the evaluation."
        )
    if is_adapter(source.saved("grpo")):
        neuron.extend_adapter(model.model, source.saved("grpo"), job.out / "model")
    else:
        model.model.save_pretrained(job.out / "model")
        prompter.processor.save_pretrained(job.out / "model")
    return {**metrics, "agreement": agreement, "unchanged_tokens": unchanged, **source.block_metric}


def _rows(prompter: Prompter, prompt: Prompt, gain: Record) -> list[Row]:
    """Both completions as tokens again. A forced start keeps its own, which the text alone might not give."""
    rows = []
    for mode in MODES:
        forced = prompter.forcing.steer(mode)[0]
        rest = gain[f"{mode}_completion"].removeprefix(prompter.decode(forced))
        rows.append((prompt, forced + prompter.encode(prompter.block.with_own_tags(rest))))
    return rows


def _fit(job: Job[ChoiceParams], probe: Probe, neuron: Neuron, gains: list[Record]) -> tuple[Tensor, Metrics]:
    """The probe's score of each example, and what the neuron's decisions come to under cross-validation."""
    grpo, labels = job.params.grpo, Labels.of(gains)
    price, budget = Price(grpo.think_price or 0, grpo.token_price or 0), grpo.token_budget
    strength = probe.best_strength(labels.gain(labels.typical_price(price) if budget else price))

    folds = [(seen_N, neuron.follower(seen_N)) for seen_N in probe.folds]

    def skips(at: Price) -> Tensor:
        skips_N = torch.zeros(len(gains), dtype=torch.bool)
        for seen_N, follow in folds:
            skips_N[~seen_N] = follow(SHARPNESS * probe.scores(labels.gain(at), strength, seen_N)[seen_N]) > 0
        return skips_N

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
