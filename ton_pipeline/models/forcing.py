"""The token ids that force a mode. They are cut from whole targets, because tags share tokens with their neighbours."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import TYPE_CHECKING, Self

from ton_pipeline.answers.completion import SKIP
from ton_pipeline.answers.native import STYLES
from ton_pipeline.packed.sequences import Engine, Generation, Ids, Request

if TYPE_CHECKING:
    from ton_pipeline.models.prompter import Prompter


@dataclass(frozen=True)
class Forcing:
    opening: Ids
    """What a skip and a thought start with."""
    thinking: Ids
    """What a thought starts with. It is longer than `opening` where a native block has a line break of its own."""
    blank: Ids
    """The tokens that, after `thinking`, would leave the thought blank."""
    skip: Ids
    """A skip, up to its answer. It stops before a token that could hold the start of the answer too."""
    decision: slice
    """The tokens of `skip` whose joint probability is `p_skip`."""

    @classmethod
    def of(cls, prompter: "Prompter") -> Self:
        answers = itertools.product(("3", "yes", "[0", '{"', "-1"), STYLES)
        skips = [prompter.target(prompter.completion(SKIP, answer, style)) for answer, style in answers]
        thoughts = [prompter.target(prompter.completion(thought, "3")) for thought in ("The", "3", "A")]
        skip = tuple(commonprefix(skips))
        opening = tuple(commonprefix([skip, *thoughts]))
        thinking = tuple(commonprefix(thoughts)) if prompter.native else opening
        closed = next((n for n in range(len(skip)) if "</think>" in prompter.decode(skip[:n])), len(skip))
        unwritten = "" if prompter.native else "<think>".removeprefix(prompter.decode(opening).lstrip())
        texts = prompter.tokenizer.batch_decode([[token] for token in range(len(prompter.tokenizer))])
        leaves_blank = re.compile(re.escape(unwritten) + r"(\s+$|\s*<)")
        blank = {token for token, text in enumerate(texts) if leaves_blank.match(text)} | prompter.end_ids
        return cls(opening, thinking, tuple(sorted(blank)), skip, slice(len(opening), closed))

    def steer(self, mode: str) -> tuple[Ids, Ids]:
        """The tokens that a mode forces, and those that it bans right after them."""
        return {"think": (self.thinking, self.blank), "skip": (self.skip, ())}.get(mode, ((), ()))

    def p_skip(self, log_probs: tuple[float, ...]) -> float:
        """From the log-probabilities of a forced skip's tokens."""
        return math.exp(sum(log_probs[self.decision]))


class Unthinking:
    """An engine for plain replies. A model that already thinks gets its empty block first, which is then cut off."""

    def __init__(self, engine: Engine, prompter: "Prompter") -> None:
        self._engine, self._block = engine, prompter.no_thought

    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        if not (length := len(self._block)):
            return self._engine.generate(requests, max_tokens, temperature)
        after = [replace(request, forced=self._block + request.forced) for request in requests]
        generations = self._engine.generate(after, max_tokens + length, temperature)
        return [Generation(generation.ids[length:], generation.truncated) for generation in generations]
