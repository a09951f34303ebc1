"""Drafts for speculative decoding: what came next when the last few tokens were written before.

Rollouts repeat their tags and turns of phrase, and a CPU scores a few more tokens in nearly the same time. A draft only
saves steps. Every token is still drawn from the model, and a drafted one counts only where that draw agrees with it.
"""

from collections.abc import Iterator, Sequence

from ton_pipeline.packed.sequences import Ids

CONTEXT, CONTEXTS = 4, 2**18
"""The most tokens that a guess depends on, and the most contexts that are remembered."""
STEP_TOKENS, LONGEST = 16, 5
"""The most tokens of a step with drafts, and of one draft."""
RECENT = 8
"""A step has drafts only if, in some row, at least half of the guesses at this many last tokens were right."""
START = -1


class Drafter:
    def __init__(self) -> None:
        self._next: dict[Ids, int] = {}

    def learn(self, ids: Sequence[int]) -> bool:
        """Remembers the last token, and says whether it would have guessed that."""
        if len(self._next) > CONTEXTS:
            self._next.clear()
        before = ids[-CONTEXT - 1 : -1]
        guess = self._guess(before)
        self._next.update(dict.fromkeys(_contexts(before), ids[-1]))
        return guess == ids[-1]

    def drafts(self, rows: Sequence[tuple[Sequence[int], Sequence[bool]]]) -> list[Ids]:
        """All of one length. A row is a completion so far, and what `learn` said of its tokens."""
        hopeful = any(2 * sum(guessed[-RECENT:]) >= len(guessed[-RECENT:]) for _, guessed in rows)
        length = min(LONGEST, STEP_TOKENS // len(rows) - 1) if hopeful else 0
        return [self._draft(ids, length) for ids, _ in rows]

    def _draft(self, ids: Sequence[int], length: int) -> Ids:
        known, draft = ids[-CONTEXT:], list[int]()
        for _ in range(length):
            guess = self._guess([*known, *draft])
            draft.append(ids[-1] if guess is None else guess)
        return tuple(draft)

    def _guess(self, ids: Sequence[int]) -> int | None:
        return next((self._next[context] for context in _contexts(ids) if context in self._next), None)


def _contexts(ids: Sequence[int]) -> Iterator[Ids]:
    """The longest first."""
    last = (START, *ids)[-CONTEXT:]
    return (last[start:] for start in range(len(last)))
