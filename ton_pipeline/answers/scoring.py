"""The strict score of a completion, for every kind of answer."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ton_pipeline.answers import actions
from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.completion import Completion, read_completion
from ton_pipeline.answers.matching import matches
from ton_pipeline.answers.native import native_thought
from ton_pipeline.answers.points import TOLERANCE, UNIT, Frame, continuous_match, in_frame, read_point
from ton_pipeline.answers.replies import NARROWED, marked_answer, narrowed, reply_of, statement_of
from ton_pipeline.answers.statements import MAX_CHARACTERS, readings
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


def read(text: str, kind: str = "text", *, native: bool, question: str = "") -> Completion:
    """The completion's thought and final answer. `native` decides only which format is the right one."""
    return _read(text, kind, native, question)[0]


def _read(text: str, kind: str, native: bool, question: str) -> tuple[Completion, str | None]:
    """The completion, and the statement that its answer was read from."""
    if native:
        completion = Completion(text, native_thought(text), None, bare=False)
    else:
        completion = read_completion(text, actions=kind == "action")
        # A model that was taught our format has one answer block. Repeating it must not pay.
        if completion.answer is not None or (reply_of(text) or "").count("<answer>") > 1:
            return completion, completion.answer
    statement = statement_of(text, kind, question)
    return replace(completion, answer=narrowed(statement, kind, question)), statement


class Scorer:
    def __init__(self, project: Project, tolerance: float = TOLERANCE, *, native: bool = False) -> None:
        """`native` is for the completions of a model that already thinks."""
        self.project, self.tolerance, self.native = project, tolerance, native
        self._own: dict[str, Callable[[str, str], float]] = {}

    def score(
        self, kind: str, text: str, gold: str, frame: Frame = UNIT, question: str = "", *, bare_answers: bool = True
    ) -> tuple[Completion, Match]:
        """The thought never counts. Without `bare_answers`, as in training, a text with no tag at all earns nothing."""
        completion, statement = _read(text, kind, self.native, question)
        if completion.bare and not bare_answers:
            statement = None
        elif kind == "text" and match_text(reply_of(text) or "", gold):  # a gold of several sentences
            statement = gold
        return completion, self.match(kind, statement or "", gold, frame, question)

    def match(self, kind: str, answer: str, gold: str, frame: Frame = UNIT, question: str = "") -> Match:
        """Grades an answer, or a sentence that states one. The text of a question's option stands for its letter."""
        if not gold:
            return Match()
        if kind == "action":
            return self._match_action(answer, gold, frame)
        if not answer:
            return Match()
        if kind in LISTING:
            pairs = ((reading, each) for reading in _readings(answer, kind, question) for each in accepted(gold))
            outcome = float(any(self._matches(kind, *pair, frame, question) for pair in pairs))
        else:
            if kind not in self._own:
                self._own[kind] = load_plugin(self.project, kind)
            outcome = float(self._own[kind](answer, gold))
        return Match(outcome >= 1, outcome)

    def _matches(self, kind: str, answer: str, gold: str, frame: Frame, question: str) -> bool:
        if kind == "point":
            point, target = read_point(answer, frame), read_point(gold)
            return bool(point and target and continuous_match(point, target, self.tolerance))
        return matches(kind, answer, gold, question)

    def _match_action(self, answer: str, gold: str, frame: Frame) -> Match:
        action, target = actions.read_action(answer, frame), actions.read_action(gold)
        if action is None or target is None:
            return Match(correct_type=False)
        discrete = actions.discrete_match(action, target)
        click = actions.click_match(action, target, self.tolerance)
        correct = discrete and (click or target.type != "click")
        return Match(correct, float(discrete + click), actions.same_type(action, target))


def _readings(answer: str, kind: str, question: str) -> Iterator[str]:
    """The answer as it is, and then what it states. A long one is a working, which belongs in the thought."""
    yield answer
    if kind in NARROWED and len(answer) <= MAX_CHARACTERS:
        stated = readings(marked_answer(answer, kind, question) or answer, kind, question)
        yield from (reading for reading in stated if reading != answer)


def answer_in_frame(kind: str, gold: str, frame: Frame) -> str:
    """The gold answer as the model is to write it."""
    gold = accepted(gold)[0] if kind in LISTING else gold
    if kind == "point" and (point := read_point(gold)):
        return json.dumps(in_frame(point, frame))
    if kind == "action" and (action := actions.read_action(gold)):
        return actions.write_action(action, frame)
    return gold
