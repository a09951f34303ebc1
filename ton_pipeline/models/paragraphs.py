"""The points at which a thought can be ended early, and how the model's answer is read there."""

import functools
import re
from collections.abc import Sequence

from ton_pipeline.answers.completion import read_completion, thought_so_far
from ton_pipeline.answers.replies import marked_answer
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Branching, Ids

CUE = "The final answer is $\\boxed"
"""It makes a model that already thinks give a short answer. The brace is left out, since `{-` may be one token."""
BOX_TOKENS, TAGGED_TOKENS = 20, 56
"""The most tokens of an answer after the cue, and of one in TON's tags."""
ROOM = 64
"""The most tokens that reading an answer adds to a completion."""
_AFTER_THE_BOX = re.compile(r"\n|\$\S")


class Paragraphs:
    """A point is the end of a paragraph inside the think block. In a native block the start is one too: a skip.

    A thought in TON's tags is a few sentences, so there each sentence or line counts as a paragraph.
    """

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self._endings = ("\n\n",) if prompter.native else (".", "\n")
        self.ending = prompter.encode(self._endings[0])
        """The usual tokens before a point."""
        self.closing: int = prompter.encode(prompter.block.tags[1])[0]
        """The token that ends a thought, which is the first of the closing tag."""

    def is_point(self, ids: Sequence[int]) -> bool:
        """Whether there is a point after these first tokens of a completion."""
        prompter = self._prompter
        if self.is_start(ids):
            return True
        if not prompter.spelled(tuple(ids[-2:])).endswith(self._endings):
            return False
        text = prompter.decode(tuple(ids))
        return text.lstrip().startswith("<think>") and "</think>" not in text and bool(thought_so_far(text))

    def is_start(self, ids: Sequence[int]) -> bool:
        start = self._prompter.forcing.thinking
        return self._prompter.native and len(ids) == len(start) and tuple(ids) == start

    def closes_at(self, ids: Ids, position: int) -> bool:
        """Whether the closing tag is what follows that many tokens."""
        return self._prompter.decode(ids[position : position + 12]).lstrip().startswith("</think>")

    def was_stopped(self, ids: Ids, whole: Ids) -> bool:
        """Whether a thought ends after a paragraph, and `whole`, the unedited model's, does not end there too."""
        ends = (at for at, token in enumerate(ids) if token == self.closing and self.is_point(ids[:at]))
        end = next((at for at in ends if self.closes_at(ids, at)), None)
        return end is not None and not self.is_start(ids[:end]) and ids[: end + 1] != whole[: end + 1]

    @functools.cached_property
    def branching(self) -> Branching:
        """Closes the block at each point. A model that we taught then answers by itself."""
        prompter = self._prompter
        if not prompter.native:
            return Branching(self.is_point, (self.closing,), TAGGED_TOKENS)
        texts = prompter.tokenizer.batch_decode([[token] for token in range(len(prompter.tokenizer))])
        end_ids = frozenset(token for token, text in enumerate(texts) if _AFTER_THE_BOX.search(text))
        return Branching(self.is_point, prompter.encode(prompter.block.closing.lstrip() + CUE), BOX_TOKENS, end_ids)

    def answer_of(self, branch: Ids) -> str | None:
        """The answer in a branch's own tokens."""
        prompter = self._prompter
        if not prompter.native:
            completion = read_completion("<think>" + prompter.decode((self.closing, *branch)))
            return (completion.answer or None) if completion.skipped else None  # it must finish the closing tag
        text = prompter.decode(branch)
        return marked_answer(CUE + text) if text.startswith("{") else None


@functools.lru_cache(maxsize=1)
def paragraphs_of(prompter: Prompter) -> Paragraphs:
    return Paragraphs(prompter)
