"""A model's chat format: how its template writes a conversation as text, with thinking on or off."""

import datetime
import functools
import re
from collections.abc import Sequence
from typing import Any

import jinja2

from ton_pipeline.answers.completion import TAG
from ton_pipeline.errors import TonError
from ton_pipeline.example import Turn
from ton_pipeline.models.defaults import CLOCK
from ton_pipeline.models.template_probe import QUESTION, REPLY, Arguments, Switch, native_thinking
from ton_pipeline.models.think_block import TAGS

# An export's chat template holds the base model's between these. The empty texts keep Jinja from trimming its ends.
BASE_START, BASE_END = '{#- The template of the base model. -#}{{ "" }}', '{{ "" }}{#- Its end. -#}'


class ChatFormat:
    def __init__(self, processor: Any, *, thinks: bool | None = None, date: datetime.date | None = None) -> None:
        """`thinks` overrules what the template shows. `date` takes the place of the template's clock."""
        self._takes_images = hasattr(processor, "image_processor")
        self._tokenizer = tokenizer = processor.tokenizer if self._takes_images else processor
        processor.chat_template = own = _base_template(processor, tokenizer)
        self.writes_date = CLOCK in own
        self.template = _stopped_clock(date) + own if date and self.writes_date else own
        """The model's template, with the date fixed. The processor keeps the model's own."""
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        control = [token for token in special if not TAG.fullmatch(token)]
        self.control = re.compile("|".join(map(re.escape, control)))
        """Finds the tokens that structure a conversation, which no text may hold."""
        try:
            self.block, self.switch = native_thinking(own, self._render_texts, thinks) or (TAGS, Switch())
            self.lead, self.end = self._around_a_reply(tokenizer.eos_token)
            """What the template writes before a reply, and the token that ends one."""
        except jinja2.TemplateError as error:
            raise TonError(f"model: its chat template fails on one question and its reply: {error}") from error

    def message(self, turn: Turn) -> dict[str, Any]:
        """A turn as transformers takes it."""
        parts = [*[{"type": "image"}] * turn.images, {"type": "text", "text": turn.text}]
        return {"role": turn.role, "content": parts if self._takes_images else turn.text}

    def prompt(self, turns: Sequence[Turn]) -> str:
        """With thinking on, and up to where the model's own block would open."""
        return self._render([self.message(turn) for turn in turns], self.switch.on).removesuffix(self.block.prefill)

    def prompt_without_thinking(self, turns: Sequence[Turn]) -> str:
        """With the model's own switch off. Where it has none, its empty block is written for it."""
        if not self.switch.off:
            return self.prompt(turns) + self.block.empty
        return self._render([self.message(turn) for turn in turns], self.switch.off)

    def shuts_off_thinking(self, prompt: str) -> bool:
        """Whether the messages made the template close the block, as `/no_think` in SmolLM3's system prompt does."""
        return self.block.native and prompt.rstrip().endswith(self.block.tags[1])

    @functools.cached_property
    def keeps_system_prompts(self) -> bool:
        try:
            return REPLY in self.prompt([Turn("system", REPLY), Turn("user", QUESTION)])
        except jinja2.TemplateError:
            return False

    def reply_header(self, turns: Sequence[Turn]) -> str:
        """What the template writes after these turns to make the model reply, such as `Assistant:`."""
        asked = self._render([self.message(turn) for turn in turns], self.switch.on, invite=False)
        return self.prompt(turns).removeprefix(asked)

    def _render(self, messages: list[dict[str, Any]], arguments: Arguments, *, invite: bool = True) -> str:
        text = self._tokenizer.apply_chat_template(
            messages, chat_template=self.template, tokenize=False, add_generation_prompt=invite, **arguments
        )
        return str(text)

    def _render_texts(self, messages: list[dict[str, str]], arguments: Arguments) -> str:
        whole = [each | self.message(Turn(each["role"], each["content"])) for each in messages]
        return self._render(whole, arguments, invite=messages[-1]["role"] == "user")

    def _around_a_reply(self, eos_token: str) -> tuple[str, str]:
        asking, native = Turn("user", QUESTION, images=1), self.block.native
        prompt = self.prompt([asking])
        whole = self._render([*map(self.message, (asking, Turn("assistant", REPLY)))], self.switch.on, invite=False)
        before, found, tail = whole.rpartition(REPLY)
        if not found or not (native or before.startswith(prompt)):
            raise TonError(
                "model: its chat template does not write a reply after its own prompt, so there is no target to "
                "train on. Use the family's Instruct model."
            )
        # Some templates put an empty think block before every reply, though their model never writes one.
        lead = "" if native else re.sub(r"<think>\s*</think>\s*", "", before[len(prompt) :])
        end = self.control.search(tail)
        return lead, end[0] if end else eos_token


def _base_template(processor: Any, tokenizer: Any) -> str:
    """An export's template would add an instruction to ours, so the base model's is taken out of it."""
    template = processor.chat_template or tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    if not template:
        raise TonError(f"model: {tokenizer.name_or_path} has no chat template. Choose the family's Instruct model.")
    if BASE_START not in template:
        return str(template)
    tokenizer.response_template = None
    return str(template.split(BASE_START, 1)[1].rsplit(BASE_END, 1)[0])


def _stopped_clock(date: datetime.date) -> str:
    """A Jinja macro that takes the place of transformers' clock, since a template can be passed no function."""
    fields = {f"%{code}": date.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpRSTuUwWxXyYzZ"}
    fields |= {"%-d": str(date.day), "%-m": str(date.month)}
    filters = "".join(f' | replace("{code}", "{text}")' for code, text in fields.items())
    return f"{{%- macro {CLOCK}(format) -%}}{{{{ format{filters} }}}}{{%- endmacro %}}\n"
