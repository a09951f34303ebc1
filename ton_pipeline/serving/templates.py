"""The two templates that let an export work with no client code: one writes the prompt, and one reads the reply."""

import json
import re
from pathlib import Path
from typing import Any

from ton_pipeline.data.records.conversion import LABELS
from ton_pipeline.models.chat_format import BASE_END, BASE_START
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Ids
from ton_pipeline.serving.kinds import OPTION_MARKS, SEPARATORS
from ton_pipeline.serving.settings import ExportSettings

# Of two literals, a streaming parser would take the shorter at once, and leave `<answer>` in the content.
_THOUGHT_END = r"</think>(?:\s*<answer>|(?=\s*[^<\s])|\Z)"
_MODE = "{%- set ton_thinks = enable_thinking if enable_thinking is defined else none -%}"
_PREFILL = """{%- if add_generation_prompt -%}
  {{- ton.choosing if ton_thinks is none else ton.opening if ton_thinks else ton.skip -}}
{%- endif -%}"""
# A thinking model's own template always runs with thinking on, and loses the opening that it writes.
_HOLD = "{%- set ton_base -%}"
_CUT = """{%- endset -%}
{{- ton_base[: ton_base | length - (ton.prefill | length if ton_base.endswith(ton.prefill) else 0)] -}}"""


def save_processor(prompter: Prompter, settings: ExportSettings, folder: Path) -> None:
    if settings.own_template:
        prompter.processor.save_pretrained(folder)
        return
    processor, base = prompter.processor, prompter.processor.chat_template
    chat, response = chat_template(prompter, settings), response_template(prompter)
    processor.chat_template, prompter.tokenizer.response_template = chat, response
    try:
        processor.save_pretrained(folder)
    finally:
        processor.chat_template, prompter.tokenizer.response_template = base, None


def chat_template(prompter: Prompter, settings: ExportSettings) -> str:
    """The base model's template, after a part that rewrites the messages and before one that starts the reply."""
    values = {
        "prompts": settings.prompt_of,
        "ends": settings.instruction_ends,
        "kind": settings.kind,
        "cues": [[kind, list(weights.items())] for kind, weights in settings.cues.items()],
        "separators": list(SEPARATORS) if settings.cues else [],
        "option_marks": OPTION_MARKS if "choice" in settings.prompts else [],
        "question": settings.question,
        "labels": settings.labels,
        "labels_start": LABELS,
        "frame": [round(side) for side in settings.frame or ()],
        "sees": prompter.sees,
        "opening": _as_text(prompter, prompter.forcing.thinking),
        "choosing": prompter.block.prefill if settings.own_style else "",
        "prefill": prompter.block.prefill,
        "system": prompter.system_turns,
        "skip": _as_text(prompter, prompter.forcing.skip),
    }
    # JSON without `null` is a Jinja literal, in which a user's words stay text.
    constants = "{%- set ton = " + json.dumps(values, ensure_ascii=False) + " -%}\n"
    instruction = Path(__file__).with_name("instruction.jinja").read_text(encoding="utf-8")
    base = prompter.processor.chat_template.removesuffix("\n")  # as Jinja drops it at the end of a template
    switch = "".join(f"{{%- set {name} = {json.dumps(value)} -%}}" for name, value in prompter.chat.switch.on.items())
    before, after = (switch + _HOLD, _CUT) if prompter.native else ("", "")
    return constants + instruction + _MODE + before + BASE_START + base + BASE_END + after + _PREFILL


def response_template(prompter: Prompter) -> dict[str, Any]:
    """The rules by which transformers and vLLM split a reply into the reasoning field and the content.

    Text outside the tags is content, so a malformed reply loses nothing.
    """
    ends = [prompter.tokenizer.decode([token]) for token in sorted(prompter.end_ids)]
    start, end = map(re.escape, prompter.block.tags)
    # A native block's line breaks are no part of the content.
    closing = rf"{end}\s*(?:<answer>|(?=[^<\s])|\Z)" if prompter.native else _THOUGHT_END
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": prompter.reply_header,
        "fields": {
            "thinking": {"open_pattern": rf"\s*{start}\s*", "close_pattern": closing, "content": "text"},
            "content": {"close": ["</answer>", *ends], "content": "text"},
        },
    }


def _as_text(prompter: Prompter, ids: Ids) -> str:
    """The longest start of these tokens that comes back as the same tokens when it is written after the prompt."""
    header = prompter.reply_header
    texts = ((ids[:n], prompter.spelled(ids[:n])) for n in range(len(ids), -1, -1))
    return next(text for start, text in texts if prompter.encode(header + text) == prompter.encode(header) + start)
