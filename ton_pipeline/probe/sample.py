"""The base model answers a sample of the training rows, with and without thinking.

It does not know the tags yet, so it is asked in plain words. Both ways end with the same cue for the answer.
A model that already thinks is forced each way in its own think block.
"""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ton_pipeline.answers.completion import SKIP, thought_so_far
from ton_pipeline.answers.prompts import Template, conclusion_prompt, direct_prompt, step_by_step_prompt, template
from ton_pipeline.answers.scoring import Scorer, answer_in_frame
from ton_pipeline.engines.completions import predict
from ton_pipeline.example import Example
from ton_pipeline.models.context import answer_tokens
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Engine, Ids, Prompt, Request
from ton_pipeline.probe.forecast import Answered, Way
from ton_pipeline.thoughts.settings import Thoughts
from ton_pipeline.thoughts.writing import write_thoughts

OPENING, CUE = "First,", "Answer:"
"""Forced starts of a thought and of an answer. Without them a small model mixes the two up."""


@dataclass(frozen=True)
class Lesson:
    """An example as SFT would teach it."""

    prompt: Prompt
    think: Ids
    skip: Ids


@dataclass
class Asker:
    source: ModelSource
    engine: Engine
    scorer: Scorer
    max_tokens: int
    generated: int = 0
    seconds: float = 0

    def ask(
        self, examples: Sequence[Example], reversed_thoughts: dict[str, str], wording: Template
    ) -> list[tuple[Answered, Lesson]]:
        prompter = self.source.prompter
        if prompter.native:
            return self._ask_natively(examples, wording)
        direct = self._answers(examples, [direct_prompt] * len(examples))
        prompts = [prompter.prompt(example, step_by_step_prompt) for example in examples]
        thoughts = [OPENING + text for text in self._continue(prompts, OPENING, self.max_tokens)]
        thoughts = [prompter.control.sub("", thought) for thought in thoughts]
        reasoned = self._answers(examples, [functools.partial(conclusion_prompt, thought=each) for each in thoughts])
        results = []
        for example, thought, think, skip in zip(examples, thoughts, reasoned, direct, strict=True):
            taught = example.thought or reversed_thoughts.get(example.example_id) or thought
            lesson = _lesson(prompter, example, taught, wording)
            ways = (
                Way(think[0], len(prompter.encode(thought)) + think[1], len(lesson.think)),
                Way(*skip, len(lesson.skip)),
            )
            results.append((Answered(example, len(lesson.prompt.ids), *ways), lesson))
        return results

    def _ask_natively(self, examples: Sequence[Example], wording: Template) -> list[tuple[Answered, Lesson]]:
        prompter, since, results = self.source.prompter, time.monotonic(), []
        asked = [dict.fromkeys(("think", "skip"), prompter.prompt(example, wording)) for example in examples]
        for example, reply in zip(examples, predict(self.engine, prompter, asked, self.max_tokens), strict=True):
            thought = example.thought or prompter.control.sub("", thought_so_far(reply["think"]["completion"]))
            lesson, ways = _lesson(prompter, example, thought, wording), []
            for mode, taught in (("think", lesson.think), ("skip", lesson.skip)):
                text, tokens = reply[mode]["completion"], reply[mode]["completion_tokens"]
                _, match = self.scorer.score(example.kind, text, example.answer, lesson.prompt.frame, example.question)
                ways.append(Way(match.correct, tokens, len(taught)))
                self.generated += tokens
            results.append((Answered(example, len(lesson.prompt.ids), *ways), lesson))
        self.seconds += time.monotonic() - since
        return results

    def reverse_think(self, examples: Sequence[Example], settings: Thoughts) -> dict[str, str]:
        """The usable thoughts, by example."""
        prompter, wording = self.source.prompter, template(self.source.project, settings.template)
        tasks = [(example, prompter.prompt(example, wording)) for example in examples]
        records = write_thoughts(self.engine, prompter, tasks, settings, self.scorer)
        return {e.example_id: r["thought"] for e, r in zip(examples, records, strict=True) if not r["fault"]}

    def _answers(self, examples: Sequence[Example], wordings: Sequence[Template]) -> list[tuple[bool, int]]:
        """Whether the first line of each reply is right, and its tokens."""
        prompter = self.source.prompter
        prompts = [prompter.prompt(example, wording) for example, wording in zip(examples, wordings, strict=True)]
        replies = self._continue(prompts, CUE, answer_tokens(prompter, list(examples)))
        answers = [reply.strip().partition("\n")[0] for reply in replies]
        return [
            (
                self.scorer.match(e.kind, answer, e.answer, prompt.frame, e.question).correct,
                len(prompter.encode(answer)),
            )
            for e, prompt, answer in zip(examples, prompts, answers, strict=True)
        ]

    def _continue(self, prompts: Sequence[Prompt], opening: str, max_tokens: int) -> list[str]:
        prompter, since = self.source.prompter, time.monotonic()
        forced = prompter.opening(opening)
        replies = self.engine.generate([Request(prompt, 0, forced) for prompt in prompts], len(forced) + max_tokens, 0)
        self.seconds += time.monotonic() - since
        self.generated += sum(len(reply.ids) for reply in replies)
        return [prompter.decode(reply.ids[len(forced) :]) for reply in replies]


def _lesson(prompter: Prompter, example: Example, thought: str, wording: Template) -> Lesson:
    prompt = prompter.prompt(example, wording)
    answer = answer_in_frame(example.kind, example.answer, prompt.frame)
    return Lesson(prompt, *(prompter.target(prompter.completion(each, answer)) for each in (thought.strip(), SKIP)))
