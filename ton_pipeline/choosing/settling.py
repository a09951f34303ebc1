"""Labels a model's own thoughts: its answer at each point, and where that answer settles. It needs no gold."""

import bisect
from dataclasses import dataclass, replace
from os.path import commonprefix
from statistics import fmean
from typing import NamedTuple

from ton_pipeline.answers.agreement import same_answer, short_answer
from ton_pipeline.answers.completion import read_completion
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.choosing.thought import Point, Thought
from ton_pipeline.engines.completions import Generating
from ton_pipeline.engines.eliciting import elicited_answer
from ton_pipeline.example import Example
from ton_pipeline.hashing import seed_of
from ton_pipeline.models.paragraphs import paragraphs_of
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Ids, Prompt
from ton_pipeline.runtime.store.tables import Record

STOPPED = 128
"""How many thoughts are also stopped at a random point, to see what the model then replies."""


class Outcome(NamedTuple):
    """Of a whole completion. `correct` is None for a row with no gold."""

    answer: str | None
    correct: bool | None
    tokens: float


@dataclass(frozen=True)
class Labeller:
    generating: Generating
    scorer: Scorer
    skips: bool
    """Whether the start is a point. If not, skipping is fitted apart, and the thoughts are forced."""

    def measure(self, examples: list[Example], prompts: list[Prompt], fitted: set[str]) -> list[Thought]:
        """`fitted` has the ids of the examples that the edit will be fitted on."""
        mode = "auto" if self.skips else "think"
        replies = self.generating.complete([{mode: prompt} for prompt in prompts], branched=True)
        thoughts = [
            self._thought(example, reply[mode], fitted=example.example_id in fitted)
            for example, reply in zip(examples, replies, strict=True)
        ]
        sample = [index for index, thought in enumerate(thoughts) if thought.fitted and thought.points][:STOPPED]
        begun = [(prompts[index], self._stopped_at_random(thoughts[index])) for index in sample]
        stopped = self.generating.finish(begun)
        for index, record in zip(sample, stopped, strict=True):
            thoughts[index] = replace(thoughts[index], stopped_ids=tuple(record["ids"]))
        return thoughts

    def _thought(self, example: Example, record: Record, *, fitted: bool) -> Thought:
        prompter, ids = self.generating.prompter, tuple(record["ids"])
        whole = outcome_of(record, example, self.scorer)
        return Thought(
            example_id=example.example_id,
            split=example.split,
            fitted=fitted,
            completion=record["completion"],
            completion_tokens=len(ids),
            reply_tokens=len(ids) - _closing_position(prompter, ids),
            truncated=record["truncated"],
            answer=whole.answer,
            correct=whole.correct,
            points=self._points(example, record, whole),
            ids=ids,
        )

    def _points(self, example: Example, record: Record, whole: Outcome) -> list[Point]:
        """A point at which the thought ends anyway is left out."""
        prompter, ids = self.generating.prompter, tuple(record["ids"])
        paragraphs, outcomes = paragraphs_of(prompter), {}
        for at, branch in record["branches"]:
            if not paragraphs.closes_at(ids, at) and (self.skips or not paragraphs.is_start(ids[:at])):
                answer = paragraphs.answer_of(tuple(branch))
                outcomes[at] = Outcome(answer, _is_correct(answer, record, example, self.scorer), at)
        if not outcomes:
            return []
        # A completion that was cut off has no answer, but a stop earns nothing by that: the cap is ours.
        last = outcomes[max(outcomes)] if record["truncated"] else whole
        agreeing = [agree(each.answer, last.answer, example) for each in outcomes.values()]
        first = 0 if paragraphs.is_start(ids[: min(outcomes)]) else 1
        return [
            Point(
                paragraph=first + index,
                tokens=at,
                characters=len(prompter.decode(ids[:at])),
                answer=each.answer,
                agrees=agreeing[index],
                correct=each.correct,
                settled=all(agreeing[index:]),
                loss=float(not agreeing[index] if each.correct is None else bool(last.correct) - each.correct),
            )
            for index, (at, each) in enumerate(outcomes.items())
        ]

    def _stopped_at_random(self, thought: Thought) -> Ids:
        """At a settled point if there is one, since that is where the edit will stop."""
        points = [point for point in thought.points if point.settled] or thought.points
        point = points[seed_of("stop", thought.example_id) % len(points)]
        return (*thought.ids[: point.tokens], paragraphs_of(self.generating.prompter).closing)


def outcome_of(record: Record, example: Example, scorer: Scorer) -> Outcome:
    text, answer = record["completion"], None
    reply = text.rpartition("</think>")[2]
    if not record["truncated"] and not scorer.native:
        answer = read_completion(text).answer
    elif not record["truncated"] and "<think>" not in reply:
        answer = short_answer(reply, example.question) or elicited_answer(record, example)
    return Outcome(answer, _is_correct(answer, record, example, scorer), record["completion_tokens"])


def agree(one: str | None, other: str | None, example: Example) -> bool:
    return bool(one and other and same_answer(one, other, example.question))


def stray_tag_rate(thoughts: list[Thought], prompter: Prompter) -> float:
    """The share of the stops after which a model that already thinks leaves its tag unfinished, or writes another.

    The branches of a model that we taught are whole replies, so its labels show such faults point by point.
    """

    def is_stray(thought: Thought) -> bool:
        rest = prompter.decode(thought.stopped_ids[len(commonprefix([thought.stopped_ids, thought.ids])) :])
        return not rest.startswith("</think>") or rest.count("think>") > 1

    stopped = [thought for thought in thoughts if thought.stopped_ids]
    return fmean(map(is_stray, stopped)) if stopped and prompter.native else 0.0


def _is_correct(answer: str | None, record: Record, example: Example, scorer: Scorer) -> bool | None:
    if not example.answer:
        return None
    return scorer.match(example.kind, answer or "", example.answer, tuple(record["frame"]), example.question).correct


def _closing_position(prompter: Prompter, ids: Ids) -> int:
    """How many tokens come before the closing tag. Without a block that is none, and in an open one all."""
    before, closed, _ = prompter.decode(ids).partition("</think>")
    if not closed:
        return len(ids) if "<think>" in before else 0
    return bisect.bisect_right(range(len(ids)), len(before), key=lambda at: len(prompter.decode(ids[: at + 1])))
