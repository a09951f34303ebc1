"""How a model's think block opens and closes: as TON's tags in plain text, or as its own chat template writes it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

_QUESTION, _THOUGHT, REPLY = "QUESTION", "THOUGHT", "TARGET"


@dataclass(frozen=True)
class ThinkBlock:
    opening: str
    closing: str
    empty: str
    """The whole block of a skip."""
    native: bool = False
    """The model already thinks in it."""
    prefill: str = ""
    """The part of `opening` that its template puts into the prompt. It is cut off, so that the model can choose."""

    @property
    def tags(self) -> tuple[str, str]:
        return self.opening.strip(), self.closing.strip()

    def around(self, thought: str) -> str:
        return self.opening + thought + self.closing if thought.strip() else self.empty

    def with_think_tags(self, text: str) -> str:
        """Completions are stored and read with `<think>` and `</think>`, whatever the model calls them."""
        return text.replace(self.tags[0], "<think>").replace(self.tags[1], "</think>")

    def with_own_tags(self, text: str) -> str:
        return text.replace("<think>", self.tags[0]).replace("</think>", self.tags[1])


TAGS = ThinkBlock("<think>", "</think>", "<think>\n\n</think>")
_KNOWN = (
    ThinkBlock("<think>\n", "\n</think>\n\n", "<think>\n\n</think>\n\n", native=True),
    ThinkBlock("<|channel>thought\n", "\n<channel|>", "<|channel>thought\n<channel|>", native=True),
)


def native_block(template: str, render: Callable[[str, bool, dict[str, str] | None], str]) -> ThinkBlock | None:
    """The block of a model that thinks: its template opens one in the prompt, or has the switch `enable_thinking`.

    `render(question, thinking, reply)` gives a prompt, or with the fields of a reply, a whole conversation.
    """
    prompts = [render(_QUESTION, thinking, None) for thinking in (True, False)]
    on, off = (prompt.rpartition(_QUESTION)[2] for prompt in prompts)
    block = next((each for each in _KNOWN if each.tags[0] in on or each.tags[1] in template), None)
    if block is None or (block.tags[0] not in on and prompts[0] == prompts[1]):
        return None
    whole = render(_QUESTION, True, {"content": REPLY, "reasoning_content": _THOUGHT}).rpartition(_QUESTION)[2]
    start, end = block.tags
    if start in whole and _THOUGHT in whole:
        opening, closing = whole[whole.rindex(start) : whole.rindex(REPLY)].split(_THOUGHT)
        if (opening, closing) != (block.opening, block.closing):
            block = ThinkBlock(opening, closing, opening + closing, native=True)
    if start in off and end in (empty := off[off.rindex(start) :]):
        block = replace(block, empty=empty)
    return replace(block, prefill=on[on.rindex(start) :] if start in on else "")
