"""The completion of a model that already thinks: its own think block, and then a reply in its own style."""

import re

from ton_pipeline.answers.completion import Completion

STYLES = {"plain": "{}", "boxed": "\\boxed{{{}}}", "tags": "<answer>{}</answer>"}
_ANNOUNCED = re.compile(r"\banswer(?:\**:| is\b:?)", re.IGNORECASE)
_WRAPPED = re.compile(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}")


def read_native(text: str) -> Completion:
    """A text with no think block is all reply. One whose block never closes has no answer."""
    block, closed, reply = text.rpartition("</think>")
    if "<think>" in reply or not reply.strip():
        return Completion(text, None, None, bare=False)
    before, opened, thought = block.partition("<think>")
    well_formed = opened and closed and not before.strip() and "think>" not in thought
    return Completion(text, thought if well_formed else None, answer_in(reply), bare=False)


def style_of(text: str) -> str:
    reply = text.rpartition("</think>")[2]
    if "<answer>" in reply:
        return "tags"
    return "boxed" if "\\boxed{" in reply else "plain"


def answer_in(reply: str) -> str | None:
    """What the reply marks as its answer, or else its last line. A reply that is JSON counts whole."""
    style, reply = style_of(reply), reply.strip()
    if style == "tags":
        answer, closed, _ = reply.rpartition("<answer>")[2].partition("</answer>")
        return answer.strip() if closed else None
    if style == "boxed":
        return _last_box(reply)
    if reply.startswith(("```", "{", "[")):
        return reply.removeprefix("```json").strip("`\n ")
    return _announced_or_last_line(reply)


def _last_box(reply: str) -> str | None:
    """The content of the last `\\boxed{…}`, if its braces close."""
    inside, depth = reply.rpartition("\\boxed{")[2], 1
    for brace in re.finditer(r"[{}]", inside):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return _WRAPPED.sub(r"\1", inside[: brace.start()]).strip()
    return None


def _announced_or_last_line(reply: str) -> str | None:
    """The first line after the last "answer:" or "answer is". Without those words, the last line."""
    *announcements, rest = _ANNOUNCED.split(reply)
    plain_lines = (line.replace("**", "").strip() for line in rest.splitlines())
    lines = [line for line in plain_lines if line]
    if not lines:
        return None
    return lines[0] if announcements else lines[-1]
