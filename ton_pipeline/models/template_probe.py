"""Finds out whether and how a model thinks, by rendering small conversations with its chat template."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2

from ton_pipeline.errors import TonError
from ton_pipeline.models.think_block import ThinkBlock
from ton_pipeline.models.thinking import THINKING_WORDS

Arguments = dict[str, Any]
"""Variables of a chat template, which a server takes as `chat_template_kwargs`."""
Render = Callable[[list[dict[str, str]], Arguments], str]
"""Renders messages. A conversation that ends with the user's turn gets the start of a reply."""

QUESTION, THOUGHT, REPLY = "QUESTION", "PONDERING", "TARGET"

_ASKING = {"role": "user", "content": QUESTION}
_REPLYING = {"role": "assistant", "content": REPLY}
_THOUGHT_FIELDS = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
_ON_AND_OFF: list[tuple[Any, Any]] = [
    (True, False),
    ("high", "none"),
    ("high", "no_think"),
    ("thinking", "chat"),
    ("enabled", "disabled"),
    ("on", "off"),
    (-1, 0),
]
_CLOSING_TAG = re.compile(rf"[<\[◁]\|?/[\w:]*(?:{THINKING_WORDS})\w*\|?[>\]▷]", re.IGNORECASE)
_USUAL_BLOCKS = (
    ThinkBlock("<think>\n", "\n</think>\n\n", "<think>\n\n</think>\n\n", native=True),
    ThinkBlock("<|channel>thought\n", "\n<channel|>", "<|channel>thought\n<channel|>", native=True),
)
"""What these models write, where their templates do not show it."""


@dataclass(frozen=True)
class Switch:
    """The template's arguments that turn thinking on and off. Both are empty where it has no switch."""

    on: Arguments = field(default_factory=dict)
    off: Arguments = field(default_factory=dict)


def native_thinking(template: str, render: Render, declared: bool | None) -> tuple[ThinkBlock, Switch] | None:
    """The block and the switch of a model that already thinks. `declared` is the user's word on whether it does."""
    if declared is False:
        return None
    block = _named_block(template)
    switch = _switch(template, render, block)
    whole = _rendered(render, [_ASKING, _REPLYING | _THOUGHT_FIELDS], switch.on) or ""
    if block is None and (switch.off or THOUGHT in whole):
        raise _unsupported(whole)
    if block is None:
        return (_USUAL_BLOCKS[0], switch) if declared else None
    if not (declared or switch.off or _thinks_unasked(template, render, block)):
        return None
    return _as_written(block, render, switch, whole), switch


def _rendered(render: Render, messages: list[dict[str, str]], arguments: Arguments) -> str | None:
    """None where the template rejects these messages or arguments."""
    try:
        return render(messages, arguments)
    except (jinja2.TemplateError, TypeError, ValueError):
        return None


def _after_question(text: str) -> str:
    return text.rpartition(QUESTION)[2]


def _named_block(template: str) -> ThinkBlock | None:
    """The block whose tags stand in the template's source."""
    for block in _USUAL_BLOCKS:
        if any(tag in template for tag in block.tags):
            return block
    if found := _CLOSING_TAG.search(template):
        opening, closing = found[0].replace("/", ""), found[0]
        return ThinkBlock(opening, closing, opening + closing, native=True)
    return None


def _thinking_variables(template: str) -> list[str]:
    """The usual name of a switch comes first, since some templates have a level of effort as well."""
    names = {text for _, token, text in jinja2.Environment().lex(template) if token == "name"}
    found = (name for name in names if re.search(THINKING_WORDS, name, re.IGNORECASE))
    return sorted(found, key=lambda name: (name != "enable_thinking", len(name), name))


def _switch(template: str, render: Render, block: ThinkBlock | None) -> Switch:
    """A switch changes the prompt, and leaves no block open when it is off."""
    default = render([_ASKING], {})
    for name in _thinking_variables(template):
        for on, off in _ON_AND_OFF:
            thinking, plain = (_rendered(render, [_ASKING], {name: value}) for value in (on, off))
            if not thinking or not plain or thinking == plain or (block and _ends_open(plain, block)):
                continue
            keeps_its_default = on is not True and default != plain
            return Switch({} if keeps_its_default else {name: on}, {name: off})
    return Switch()


def _ends_open(prompt: str, block: ThinkBlock) -> bool:
    return _after_question(prompt).rstrip().endswith(block.tags[0])


def _thinks_unasked(template: str, render: Render, block: ThinkBlock) -> bool:
    """Of a template that knows a think block and has no switch."""
    start, end = block.tags
    prompt = render([_ASKING], {})
    if _ends_open(prompt, block) or re.search(THINKING_WORDS, prompt, re.IGNORECASE):  # as in a level of effort
        return True
    if end in _after_question(_rendered(render, [_ASKING, _REPLYING], {}) or ""):
        return False  # Qwen3's Instruct models put an empty block before every reply, and never write in one
    earlier = _REPLYING | {"content": start + THOUGHT + end + REPLY}
    strips = THOUGHT not in (_rendered(render, [_ASKING, earlier, _ASKING], {}) or THOUGHT)
    if strips and not _thinking_variables(template):
        return True
    raise TonError(
        f"model: its chat template knows `{end}`, and does not show whether the model writes that. Makers ship such a "
        "template with both kinds of model. Set `prompt.thinks: true` if it thinks before it answers, and "
        "`prompt.thinks: false` if it does not."
    )


def _as_written(block: ThinkBlock, render: Render, switch: Switch, whole: str) -> ThinkBlock:
    """The block with the template's own line breaks. `whole` is a conversation whose reply has a thought."""
    start, end = block.tags
    on, off = (_after_question(render([_ASKING], arguments)) for arguments in (switch.on, switch.off))
    prefill = on[on.rindex(start) :] if _ends_open(on, block) else ""
    header = on.removesuffix(prefill)

    def from_its_start(text: str) -> str:
        """Some models write a line break between the reply's header and the block."""
        reply = text.partition(header)[2] if header else text
        return reply if reply.lstrip().startswith(start) else text[text.rindex(start) :]

    if THOUGHT in whole:
        written = _after_question(whole).rpartition(REPLY)[0]
        opening, _, closing = from_its_start(written).partition(THOUGHT) if start in written else ("", "", "")
        if (opening.strip(), closing.strip()) != block.tags:
            raise _unsupported(whole)
        if (opening, closing) != (block.opening, block.closing):
            block = ThinkBlock(opening, closing, opening + closing, native=True)
    elif prefill:
        block = replace(block, opening=prefill)
    if start in off and end in (empty := from_its_start(off)):
        block = replace(block, empty=empty)
    return replace(block, prefill=prefill)


def _unsupported(whole: str) -> TonError:
    shown = _after_question(whole).partition(REPLY)[0].replace(THOUGHT, "…")
    reason = f"writes a thought as {shown!r}" if THOUGHT in whole else "has a switch for that, and names no tags"
    return TonError(
        f"model: it already thinks, and its chat template {reason}. Only a thought between one opening and one "
        "closing tag, such as `<think>` and `</think>`, can be skipped or stopped. Choose another model."
    )
