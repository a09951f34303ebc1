"""The strict score of a completion, for every kind of answer."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from ton_pipeline.answers import actions
from ton_pipeline.answers.completion import Completion, read_completion
from ton_pipeline.answers.discrete import match_choice, match_number, match_text
from ton_pipeline.answers.points import TOLERANCE, UNIT, Frame, continuous_match, in_frame, read_point
from ton_pipeline.plugins import load_plugin
from ton_pipeline.project import Project

DISCRETE: dict[str, Callable[[str, str], bool]] = {"number": match_number, "text": match_text, "choice": match_choice}
SPATIAL = ("point", "action")
KINDS = (*DISCRETE, *SPATIAL)


@dataclass(frozen=True)
class Match:
    correct: bool = False
    outcome: float = 0.0
    """The outcome reward: discrete plus continuous match."""
    correct_type: bool | None = None
    """For an action, whether its type is right."""


class Scorer:
    def __init__(self, project: Project, tolerance: float = TOLERANCE) -> None:
        self.project, self.tolerance = project, tolerance
        self._own: dict[str, Callable[[str, str], float]] = {}

    def score(
        self, kind: str, text: str, gold: str, frame: Frame = UNIT, *, bare_answers: bool = True
    ) -> tuple[Completion, Match]:
        """Correctness reads the answer block alone. With `bare_answers`, a text without tags is the answer."""
        completion = read_completion(text, actions=kind == "action")
        answer = text.strip() if completion.bare and bare_answers else completion.answer
        return completion, self.match(kind, answer or "", gold, frame)

    def match(self, kind: str, answer: str, gold: str, frame: Frame = UNIT) -> Match:
        if kind == "action":
            return self._match_action(answer, gold, frame)
        if not answer:
            return Match()
        if kind == "point":
            point, target = read_point(answer, frame), read_point(gold)
            outcome = float(bool(point and target and continuous_match(point, target, self.tolerance)))
        elif kind in DISCRETE:
            outcome = float(DISCRETE[kind](answer, gold))
        else:
            if kind not in self._own:
                self._own[kind] = load_plugin(self.project, kind)
            outcome = float(self._own[kind](answer, gold))
        return Match(outcome >= 1, outcome)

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
    if kind == "point" and (point := read_point(gold)):
        return json.dumps(in_frame(point, frame))
    if kind == "action" and (action := actions.read_action(gold)):
        return actions.write_action(action, frame)
    return gold
