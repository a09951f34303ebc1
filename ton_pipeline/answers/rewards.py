"""The reward of one completion."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from ton_pipeline.answers.points import Frame
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.plugins import load_plugin


class Reward:
    """The paper's reward is format plus outcome, with no length term. Bonuses and the user's own rewards add to it."""

    def __init__(self, scorer: Scorer, own: Sequence[str] = (), skip_bonus: float = 0, skip_reward: float = 0) -> None:
        self._scorer, self._skip_bonus, self._skip_reward = scorer, skip_bonus, skip_reward
        self._own = [(name, load_plugin(scorer.project, name)) for name in own]

    def __call__(self, example: Example, text: str, frame: Frame) -> dict[str, Any]:
        completion, match = self._scorer.score(
            example.kind, text, example.answer, frame, example.question, bare_answers=False
        )
        reward = completion.format_ok + _finite(example.kind, match.outcome, example)
        if completion.skipped:
            reward += self._skip_reward + self._skip_bonus * match.correct
        return {
            "reward": reward + sum(_finite(name, own(completion, example), example) for name, own in self._own),
            "skipped": completion.skipped,
            "correct": match.correct,
            "format_ok": completion.format_ok,
        }


def _finite(name: str, value: Any, example: Example) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(number := float(value)):
            return number
    raise TonError(
        f"the reward `{name}` gave {value!r} for example {example.example_id}. Make it return a finite number."
    )
