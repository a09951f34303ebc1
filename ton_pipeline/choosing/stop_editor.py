"""Fits a probe to the labelled thoughts, and edits the model so that it ends a thought where the probe says."""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ton_pipeline.answers.prompts import Template
from ton_pipeline.choosing import activations
from ton_pipeline.choosing.settling import stray_tag_rate
from ton_pipeline.choosing.slot import UNCHANGED, Slot
from ton_pipeline.choosing.stop_dial import Setting, cheapest_setting, least_examples, mean_tokens, sigmoid
from ton_pipeline.choosing.stop_neuron import BAND, chance_of_closing, write_stop
from ton_pipeline.choosing.stop_probe import FOLDS, StopProbe, fit_probe
from ton_pipeline.choosing.stop_states import UNSEEN, store_states
from ton_pipeline.choosing.thought import Thought
from ton_pipeline.data.examples import subject_of
from ton_pipeline.example import Example
from ton_pipeline.models.paragraphs import paragraphs_of
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.runtime.store.tables import Record

CLEARANCE = 1.0
"""The least by which the threshold lies above the score of every position that is not a point."""
CHECKED = 4096
"""About how many positions the written edit is checked on."""
CLOSING = 0.99
"""The least chance of the closing tag, on average, where the probe says to stop."""


class StopEditor:
    """A loaded model, with its activations along the thoughts. Those are kept in `folder`, for any later fit too."""

    def __init__(
        self,
        model: activations.Model,
        prompter: Prompter,
        wording: Template,
        examples: Mapping[str, Example],
        thoughts: list[Thought],
        folder: Path,
        progress: Callable[[str, int, int], None],
    ) -> None:
        self._prompter, self._progress, self._closing = prompter, progress, paragraphs_of(prompter).closing
        self._last = activations.last_layer(model, paragraphs_of(prompter).ending)
        self._fitted = [thought for thought in thoughts if thought.fitted]
        self._thoughts = self._fitted + [thought for thought in thoughts if not thought.fitted and thought.points]

        subjects = dict.fromkeys(subject_of(examples[thought.example_id]) for thought in self._fitted)
        folds = {subject: number % FOLDS for number, subject in enumerate(subjects)}
        work = []
        for thought in self._thoughts:
            example = examples[thought.example_id]
            fold = folds[subject_of(example)] if thought.fitted else UNSEEN
            work.append((thought, functools.partial(prompter.prompt, example, wording), fold))
        self._files = store_states(model, self._last, prompter, work, folder, progress)
        self._checked_TH, self._is_point_T = self._sample()
        self.slot = Slot(self._last, self._checked_TH)

    def fit(self, max_loss: float, warn: Callable[[str], None]) -> tuple[list[Record], Record]:
        """Writes the neuron. Returns each point's `p_stop` and the stage's metrics, both from cross-validation.

        Where no stop is within `max_loss`, or the edit does not hold, the model stays as it is.
        """
        probe = fit_probe(self._files, self._last, self._progress)
        pending = map(sigmoid, probe.scores)
        scored = [(thought, [next(pending) for _ in thought.points]) for thought in self._thoughts]
        lowest, strays = sigmoid(probe.highest_other + CLEARANCE), stray_tag_rate(self._fitted, self._prompter)
        setting = cheapest_setting(scored[: len(self._fitted)], max_loss, lowest, strays)
        if fault := self._write(probe, setting) if setting else self._why_none(max_loss, strays):
            warn(f"The model was left as it is, and will end no thought early. {fault}")
            self.slot.restore()
            setting = None
        records = [
            {"example_id": thought.example_id, "paragraph": point.paragraph, "p_stop": p_stop}
            for thought, p_stops in scored
            for point, p_stop in zip(thought.points, p_stops, strict=True)
        ]
        whole_tokens = mean_tokens(self._fitted, [None] * len(self._fitted))
        return records, {
            "examples": len(self._fitted),
            "stop_regularisation": probe.strength,
            "stop_threshold": setting.threshold if setting else None,
            "lowest_stop_threshold": lowest,
            "stop_rate": setting.stop_rate if setting else 0.0,
            "stop_loss": setting.loss if setting else 0.0,
            "mean_tokens": setting.mean_tokens if setting else whole_tokens,
        }

    def _write(self, probe: StopProbe, setting: Setting) -> str | None:
        """Returns how the edit fails to hold, if it does."""
        last, hidden_TH, is_point_T = self._last, self._checked_TH, self._is_point_T
        threshold = math.log(setting.threshold / (1 - setting.threshold))
        write_stop(self.slot, last, probe, threshold, self._closing, hidden_TH[is_point_T])

        above_T = last.before(hidden_TH).double() @ (probe.weights_H - threshold * probe.one_H)
        if not (above_T[~is_point_T] < -BAND).all():
            return "The edit would also act outside the ends of a thought's paragraphs."
        unchanged = self.slot.unchanged(hidden_TH[above_T < -BAND])
        if unchanged < UNCHANGED:
            return f"The edit would keep only {unchanged:.1%} of its other tokens."
        stopping_TH = hidden_TH[above_T > BAND]
        chance_T = chance_of_closing(last, self._closing, stopping_TH, self._prompter.temperature)
        if len(chance_T) and not chance_T.mean() >= CLOSING:
            return f"The edit would close the block at only {chance_T.mean():.0%} of its stops."
        return None

    def _why_none(self, max_loss: float, strays: float) -> str:
        if not any(point.settled for thought in self._fitted for point in thought.points):
            return "In no thought does a short answer settle before the end, as the table `stops` shows."
        if len(self._fitted) < least_examples(max_loss):
            return (
                f"{len(self._fitted)} prompts cannot show that a stop loses at most {max_loss:g}. "
                "Add prompts, or raise `choice.max_loss`."
            )
        tags = f" After a stop, {strays:.0%} of its replies hold a think tag, which counts as a loss." if strays else ""
        return f"No stop loses at most {max_loss:g}.{tags} Add prompts, or raise `choice.max_loss`."

    def _sample(self) -> tuple[Tensor, Tensor]:
        """The first stored hidden states, and which of them are points. Some are, unless no thought has any."""
        hidden, is_point = list[Tensor](), list[Tensor]()
        for states in self._files:
            if sum(map(len, hidden)) < CHECKED or (states.weight_T.any() and not torch.cat(is_point).any()):
                hidden.append(states.hidden_TH)
                is_point.append(states.weight_T > 0)
        return torch.cat(hidden), torch.cat(is_point)
