"""The stop beside what a user could do without it, as points of accuracy against tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from ton_pipeline.answers.prompts import Template
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.choosing.settling import Outcome, agree, outcome_of
from ton_pipeline.choosing.stop_dial import THRESHOLDS, mean_tokens
from ton_pipeline.choosing.thought import Point, Thought
from ton_pipeline.engines.completions import Generating
from ton_pipeline.example import Example
from ton_pipeline.packed.sequences import Prompt
from ton_pipeline.runtime.store.tables import Record

CAPS, SHARES = 24, 10
"""The steps of the two curves that no threshold gives."""


@dataclass(frozen=True)
class Comparison:
    """The examples of one split, each with the original model's thought and the `p_stop` of its points."""

    examples: list[Example]
    thoughts: list[Thought]
    p_stops: list[list[float]]

    def estimated(self, lowest_threshold: float) -> list[Record]:
        """What the stored answers give: the stop at each threshold, each cap, and a stop just where answers settle."""
        thoughts = self.thoughts
        dial = {tuple(self._stops(each)): each for each in (1.0, *THRESHOLDS) if each >= lowest_threshold}
        longest = max(thought.thought_tokens() for thought in thoughts)
        caps = sorted({longest * step // CAPS for step in range(CAPS + 1)})
        return [
            *(self._estimate("stop", threshold, stops) for stops, threshold in dial.items()),
            *(self._estimate("cap", cap, [_first_from(thought, cap) for thought in thoughts]) for cap in caps),
            self._estimate("best", None, [thought.first_settled() for thought in thoughts]),
        ]

    def generated(
        self, generating: Generating, wording: Template, scorer: Scorer, threshold: float | None
    ) -> list[Record]:
        """The original, and the three alternatives. The cap leaves as many thought tokens as `threshold` does."""
        prompter, examples = generating.prompter, self.examples

        def outcomes(mode: str, prompt_of: Callable[[Example, Template], Prompt]) -> list[Outcome]:
            replies = generating.complete([{mode: prompt_of(example, wording)} for example in examples])
            return [outcome_of(reply[mode], each, scorer) for reply, each in zip(replies, examples, strict=True)]

        whole = [Outcome(thought.answer, thought.correct, thought.completion_tokens) for thought in self.thoughts]
        brief, switched = outcomes("auto", prompter.brief_prompt), outcomes("direct", prompter.prompt_without_thinking)

        cap, closing, capped = self._matching_cap(threshold), prompter.encode(prompter.block.closing), list(whole)
        over = [index for index, thought in enumerate(self.thoughts) if thought.thought_tokens() > cap]
        begun = [(prompter.prompt(examples[i], wording), self.thoughts[i].ids[:cap] + closing) for i in over]
        for index, record in zip(over, generating.finish(begun), strict=True):
            capped[index] = outcome_of(record, examples[index], scorer)

        original, unthinking = self._row("original", None, whole), self._row("no-think", 1, switched)
        mixed = [_mixed(original, unthinking, step / SHARES) for step in range(SHARES + 1)]
        return [original, self._row("brief", None, brief), self._row("cap", cap, capped), *mixed]

    def _stops(self, threshold: float) -> list[Point | None]:
        return [each.first_above(own, threshold) for each, own in zip(self.thoughts, self.p_stops, strict=True)]

    def _matching_cap(self, threshold: float | None) -> int:
        """The lowest cap that leaves at least as many tokens of thought as the stop does."""
        stops = self._stops(1 if threshold is None else threshold)
        ours = sum(thought.thought_tokens(stop) for thought, stop in zip(self.thoughts, stops, strict=True))
        lengths = [thought.thought_tokens() for thought in self.thoughts]
        return next(cap for cap in range(max(lengths) + 1) if sum(min(cap, each) for each in lengths) >= ours)

    def _estimate(self, method: str, setting: float | None, stops: Sequence[Point | None]) -> Record:
        ends = [stop or thought for thought, stop in zip(self.thoughts, stops, strict=True)]
        row = self._row(method, setting, [Outcome(end.answer, end.correct, 0) for end in ends])
        return row | {"estimated": True, "mean_tokens": mean_tokens(self.thoughts, stops)}

    def _row(self, method: str, setting: float | None, outcomes: list[Outcome]) -> Record:
        rows = list(zip(self.examples, self.thoughts, outcomes, strict=True))
        graded = [outcome.correct for outcome in outcomes if outcome.correct is not None]
        agreeing = [agree(outcome.answer, whole.answer, example) for example, whole, outcome in rows if whole.answer]
        return {
            "split": self.examples[0].split,
            "method": method,
            "setting": setting,
            "estimated": False,
            "n": len(outcomes),
            "accuracy": fmean(graded) if graded else None,
            "agreement": fmean(agreeing) if agreeing else None,
            "mean_tokens": fmean(outcome.tokens for outcome in outcomes),
        }


def _first_from(thought: Thought, cap: int) -> Point | None:
    """Answers are stored at the points only, so an estimated cap lets a thought finish its paragraph."""
    return next((point for point in thought.points if point.tokens >= cap), None)


def _mixed(original: Record, unthinking: Record, share: float) -> Record:
    """The expected result, where the switch is off for that share of the prompts, drawn at random."""
    means = [name for name in ("accuracy", "agreement", "mean_tokens") if original[name] is not None]
    mixed = {name: (1 - share) * original[name] + share * unthinking[name] for name in means}
    return unthinking | mixed | {"setting": share}
