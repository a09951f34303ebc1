"""Fits a probe to the measured gains, and edits the model so that it skips where the probe says."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ton_pipeline.answers.prompts import Template
from ton_pipeline.answers.scoring import read
from ton_pipeline.choosing import activations
from ton_pipeline.choosing.objective import BEYOND, Objective, Outcomes, cheapest_threshold, price_for
from ton_pipeline.choosing.probe import Probe
from ton_pipeline.choosing.sample import MODES
from ton_pipeline.choosing.skip_neuron import SkipNeuron
from ton_pipeline.choosing.slot import UNCHANGED, Slot
from ton_pipeline.data.examples import subject_of
from ton_pipeline.example import Example
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.packing import Row
from ton_pipeline.runtime.store.tables import Record

NEGATIVES, CHECKED = 48, 16
"""The examples whose completions show the neuron where to stay shut, and the further ones on which that is checked."""
SHARPNESS = 2.0
"""The margin for each unit of the probe's score. It keeps the model's own leaning from changing a decision."""
AGREEING = 0.85
"""The least share of decisions that follow the probe."""


class SkipEditor:
    """A loaded model, with its activations on N examples. `gains` has the outcome of each in both modes."""

    def __init__(
        self,
        model: activations.Model,
        prompter: Prompter,
        wording: Template,
        examples: list[Example],
        gains: list[Record],
        progress: Callable[[str, int, int], None],
        taken: Sequence[Slot] = (),
    ) -> None:
        self._prompter, self._gains = prompter, gains
        self._prompts = [prompter.prompt(example, wording) for example in examples]
        forcing, count = prompter.forcing, len(examples)

        deciding = activations.at_decision(
            model, self._prompts, forcing.opening, lambda done: progress("prompts", done, count)
        )
        sample = sorted({n * count // (NEGATIVES + CHECKED) for n in range(NEGATIVES + CHECKED)})
        checked = sample[:: 1 + NEGATIVES // CHECKED]
        negatives = [n for n in sample if n not in checked]
        negatives_TH = activations.elsewhere(model, self._rows(negatives), forcing.opening, with_prompts=True)
        self._checked_TH = activations.elsewhere(model, self._rows(checked), forcing.opening, with_prompts=False)

        last_layer, skip_token = activations.last_layer(model, forcing.opening), forcing.skip[len(forcing.opening)]
        self._neuron = SkipNeuron(last_layer, skip_token, deciding.hidden_NH, negatives_TH, taken)
        self.slot = self._neuron.slot
        numbers = {subject: number for number, subject in enumerate(dict.fromkeys(map(subject_of, examples)))}
        self._probe = Probe.of(deciding.gathered_LND, torch.tensor([numbers[subject_of(each)] for each in examples]))
        self._folds = [(seen_N, self._neuron.predictor(seen_N)) for seen_N in self._probe.folds]

    def fit(self, objective: Objective, warn: Callable[[str], None]) -> tuple[list[float], Record]:
        """Writes the neuron. Returns each example's `p_skip` and the stage's metrics, both from cross-validation."""
        outcomes, price, threshold = Outcomes.of(self._gains), objective.price, 0.0
        typical = outcomes.typical_price(price) if objective.budget or objective.max_loss is not None else price
        strength = self._probe.best_strength(outcomes.gain(typical))
        if objective.max_loss is not None:
            price = typical
            tipping_N = self._tipping(outcomes.gain(price), strength)
            threshold = cheapest_threshold(tipping_N, outcomes, objective.max_loss, self._spoiled_by_a_skip())
        elif objective.budget:
            price = price_for(
                objective.budget, outcomes, price, lambda at: self._margins(outcomes.gain(at), strength) > 0
            )
        margin_N = self._margins(outcomes.gain(price), strength, threshold)
        written = self._write(self._probe.scores(outcomes.gain(price), strength) - threshold)
        if _holds(written):
            _warn_of_no_choice(margin_N > 0, outcomes, objective, warn)
        else:
            written, margin_N = self._fall_back(written, warn)
        skips_N = margin_N > 0
        return self._neuron.p_skip(margin_N).tolist(), {
            "examples": len(skips_N),
            "token_price": price.token,
            "regularisation": strength,
            "accuracy": float(outcomes.correct(skips_N).mean()),
            "think_accuracy": float(outcomes.think_correct_N.mean()),
            "skip_rate": float(skips_N.double().mean()),
            "mean_tokens": float(outcomes.tokens(skips_N).mean()),
            **written,
        }

    def _margins(self, gain_N: Tensor, strength: float, threshold: float = 0.0) -> Tensor:
        """Each example's margin, under a probe and a neuron that were fitted without its fold."""
        margin_N = torch.zeros_like(gain_N)
        for seen_N, predict in self._folds:
            score_S = self._probe.scores(gain_N, strength, seen_N)[seen_N]
            margin_N[~seen_N] = predict(SHARPNESS * (score_S - threshold))
        return margin_N

    def _tipping(self, gain_N: Tensor, strength: float) -> Tensor:
        """The threshold at which each example's cross-validated margin is zero. A margin is linear in the threshold."""
        at_zero_N, at_one_N = self._margins(gain_N, strength), self._margins(gain_N, strength, 1.0)
        return at_zero_N / (at_zero_N - at_one_N).clamp(min=1e-3)

    def _spoiled_by_a_skip(self) -> Tensor:
        def is_well_formed(row: Record, mode: str) -> bool:
            return read(row[f"{mode}_completion"], native=self._prompter.native).format_ok

        return torch.tensor([is_well_formed(row, "think") and not is_well_formed(row, "skip") for row in self._gains])

    def _write(self, score_N: Tensor) -> Record:
        self._neuron.write(SHARPNESS * score_N)
        follows_N = (self._neuron.margins() > 0) == (score_N > 0)
        agreement = float((score_N.abs() * follows_N).sum() / score_N.abs().sum())
        return {"agreement": agreement, "unchanged_tokens": self.slot.unchanged(self._checked_TH)}

    def _fall_back(self, failed: Record, warn: Callable[[str], None]) -> tuple[Record, Tensor]:
        """Replaces an edit that does not hold by one that always thinks, or else by none. Returns the margins too."""
        cause = (
            f"The edit follows its probe on {failed['agreement']:.0%} of the examples, and keeps "
            f"{failed['unchanged_tokens']:.1%} of the model's other tokens"
        )
        remedy = "Train `sft` for longer, or add rows to the split `validation`."
        written = self._write(torch.full((len(self._prompts),), -BEYOND, dtype=torch.float64))
        if _holds(written):
            warn(f"{cause}, so the model was made to think on everything instead. {remedy}")
        else:
            self.slot.restore()
            written = {"unchanged_tokens": self.slot.unchanged(self._checked_TH)}
            warn(f"{cause}, and no simpler edit holds, so the model was left as it is. {remedy}")
        return written, self._neuron.margins()

    def _rows(self, examples: list[int]) -> list[Row]:
        """Both completions of each as tokens again. A forced start keeps its own, which the text might not give."""
        prompter, rows = self._prompter, list[Row]()
        for n in examples:
            for mode in MODES:
                forced = prompter.forcing.steer(mode)[0]
                rest = self._gains[n][f"{mode}_completion"].removeprefix(prompter.decode(forced))
                rows.append((self._prompts[n], forced + prompter.encode(prompter.block.with_own_tags(rest))))
        return rows


def _holds(written: Record) -> bool:
    return bool(written["agreement"] >= AGREEING and written["unchanged_tokens"] >= UNCHANGED)


def _warn_of_no_choice(skips_N: Tensor, outcomes: Outcomes, objective: Objective, warn: Callable[[str], None]) -> None:
    if objective.budget and outcomes.tokens(skips_N).mean() > objective.budget:
        warn(
            f"No choice meets the budget of {objective.budget:g} tokens: a skip alone takes "
            f"{outcomes.skip_tokens_N.mean():.1f}. Raise `grpo.token_budget`."
        )
    elif skips_N.all() or not skips_N.any():
        warn(
            f"The model will {'skip' if skips_N.all() else 'think on'} everything. That is right if one mode is better "
            "everywhere, which the table `gains` shows. If its skips are malformed there, raise `skip_sft.steps`. "
            "Otherwise add rows to the split `validation`."
        )
