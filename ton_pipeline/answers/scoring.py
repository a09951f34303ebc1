"""The strict score of a completion, for every kind of answer."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from ton_pipeline.answers import actions
from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.choices import match_choice, options_in
from ton_pipeline.answers.completion import Completion, read_completion
from ton_pipeline.answers.native import read_native
from ton_pipeline.answers.numbers import match_number, without_noun
from ton_pipeline.answers.points import TOLERANCE, UNIT, Frame, continuous_match, in_frame, read_point
from ton_pipeline.answers.text import match_text
from ton_pipeline.plugins import load_plugin
from ton_pipeline.project import Project

VERSION = 2
"""Raise it with any change to how a completion is read or matched. What was scored before then goes stale."""
KINDS = ("number", "text", "choice", "point", "action")
SPATIAL = ("point", "action")
LISTING = ("number", "text", "choice", "point")
"""The kinds whose gold may list several accepted answers."""


@dataclass(frozen=True)
class Match:
    correct: bool = False
    outcome: float = 0.0
    """The outcome reward: discrete plus continuous match."""
    correct_type: bool | None = None
    """For an action, whether its type is right."""


def read(text: str, kind: str = "text", *, native: bool) -> Completion:
    return read_native(text) if native else read_completion(text, actions=kind == "action")


class Scorer:
    def __init__(self, project: Project, tolerance: float = TOLERANCE, *, native: bool = False) -> None:
        """`native` is for the completions of a model that already thinks."""
        self.project, self.tolerance, self.native = project, tolerance, native
        self._own: dict[str, Callable[[str, str], float]] = {}

    def score(
        self, kind: str, text: str, gold: str, frame: Frame = UNIT, question: str = "", *, bare_answers: bool = True
    ) -> tuple[Completion, Match]:
        """Correctness reads the answer block alone. With `bare_answers`, a text without tags is the answer."""
        completion = read(text, kind, native=self.native)
        answer = text.strip() if completion.bare and bare_answers else completion.answer
        return completion, self.match(kind, answer or "", gold, frame, question)

    def match(self, kind: str, answer: str, gold: str, frame: Frame = UNIT, question: str = "") -> Match:
        """With the question at hand, the text of one of its options stands for that option's letter."""
        if not gold:
            return Match()
        if kind == "action":
            return self._match_action(answer, gold, frame)
        if not answer:
            return Match()
        if kind in LISTING:
            outcome = float(any(self._matches(kind, answer, each, frame, question) for each in accepted(gold)))
        else:
            if kind not in self._own:
                self._own[kind] = load_plugin(self.project, kind)
            outcome = float(self._own[kind](answer, gold))
        return Match(outcome >= 1, outcome)

    def _matches(self, kind: str, answer: str, gold: str, frame: Frame, question: str) -> bool:
        if kind == "point":
            point, target = read_point(answer, frame), read_point(gold)
            return bool(point and target and continuous_match(point, target, self.tolerance))
        if kind == "choice":
            return match_choice(answer, gold, options_in(question))
        if kind == "number":
            return any(match_number(each, gold) for each in {answer, without_noun(answer, question)})
        return match_text(answer, gold)

    def _match_action(self, answer: str, gold: str, frame: Frame) -> Match:
        action, target = actions.read_action(answer, frame), actions.read_action(gold)
        if action is None or target is None:
            return Match(correct_type=False)
        discrete = actions.discrete_match(action, target)
        click = actions.click_match(action, target, self.tolerance)
        correct = discrete and (click or target.type != "click")
        return Match(correct, float(discrete + click), actions.same_type(action, target))


def answer_in_frame(kind: str, gold: str, frame: Frame) -> str:
    """The gold answer as the model is to write it."""
    gold = accepted(gold)[0] if kind in LISTING else gold
    if kind == "point" and (point := read_point(gold)):
        return json.dumps(in_frame(point, frame))
    if kind == "action" and (action := actions.read_action(gold)):
        return actions.write_action(action, frame)
    return gold
