"""The one reader of replies, for `ton score`, the reward and the evaluation.

It first finds the *statement* of the final answer: what the reply marks as such (`marks`), or else the sentence
that opens or closes it with an answer (`sentences`). `statements.readings` then narrows that to the answer.
"""

import functools
import json
import re

from ton_pipeline.answers.choices import options_in
from ton_pipeline.answers.marks import CORRECTION, last_marked, on_single_lines
from ton_pipeline.answers.numbers import is_mathematics
from ton_pipeline.answers.sentences import candidates
from ton_pipeline.answers.statements import EMPHASIS, YES_OR_NO, readings

NARROWED = ("number", "choice", "text")
"""The kinds whose answer can be picked out of a sentence. `auto` stands for the likeliest of them."""
MAX_CHARACTERS = 20_000
"""Of a longer reply, only the end is read."""
_THOUGHT_ENDS = re.compile(r"</(?:think|thinking|seed:think)>|\[/THINK\]|<\|end_of_thought\|>|◁/think▷")
_THOUGHT_BEGINS = re.compile(r"<(?:think|thinking|seed:think)>|\[THINK\]|<\|begin_of_thought\|>|◁think▷")
_SECOND_LOOK = re.compile(r"\b(?:but|however|wait|re-?(?:check|consider|calculate|do)|again)\b", re.IGNORECASE)
_ANSWER_KEYS = ("final_answer", "answer", "final", "result", "choice", "label")


def reply_of(text: str) -> str | None:
    """What follows the thought. A text with no think block is all reply, and one whose block never closes has none."""
    reply = _THOUGHT_ENDS.split(text)[-1]
    if _THOUGHT_BEGINS.search(reply):
        return None
    return re.sub(r"<\|\w{1,30}\|>", "", reply[-MAX_CHARACTERS:]).strip() or None


def final_answer(text: str, kind: str = "auto", question: str = "") -> str | None:
    """The short answer in a completion or a worked solution."""
    return narrowed(statement_of(text, kind, question), kind, question)


def marked_answer(text: str, kind: str = "auto", question: str = "") -> str | None:
    """The same, but only where the text marks it as its answer."""
    reply = reply_of(text)
    return narrowed(reply and _marked(on_single_lines(reply), kind, question), kind, question)


def statement_of(text: str, kind: str, question: str) -> str | None:
    if (reply := reply_of(text)) is None:
        return None
    reply = on_single_lines(reply)
    if marked := _marked(reply, kind, question):
        return marked
    if re.search(r"<answer>|<action>|\\boxed\s*\{[^}]", reply):  # it was cut off inside its mark
        return None
    if reply.startswith(("```", "{", "[")) and (kind not in NARROWED or "\n" in reply):
        return _unfenced(reply)
    if kind not in (*NARROWED, "auto"):
        return re.split(r"\n" if kind == "point" else r"\n\s*\n", reply)[-1].strip()
    read = functools.partial(_answer_in, kind=kind, question=question)
    return next(filter(read, candidates(reply, kind, question, read)), None)


def narrowed(statement: str | None, kind: str, question: str) -> str | None:
    """The likeliest reading of the statement, or without one the statement itself."""
    return (_answer_in(statement, kind, question) or statement) if statement else None


def _answer_in(statement: str, kind: str, question: str) -> str | None:
    if kind == "auto":
        kind = _likely_kind(statement, question)
    if kind == "text" and statement.startswith(("{", "[")):  # JSON is no sentence
        return statement
    return next(iter(readings(statement, kind, question)), None) if kind in NARROWED else statement


def _likely_kind(statement: str, question: str) -> str:
    if options_in(question):
        return "choice"
    if YES_OR_NO.match(statement):
        return "text"
    stressed = " ".join(found[2] for found in EMPHASIS.finditer(statement) if not found[2].endswith(":"))
    if re.search(r"\bhow (?:many|much|old|far|long)\b", question, re.IGNORECASE) or is_mathematics(statement):
        return "number"
    wants_a_name = re.search(r"\b(?:who|whom|where)\b", question, re.IGNORECASE) and not re.search(r"\d", question)
    return "number" if re.search(r"\d", stressed or statement) and not wants_a_name else "text"


def _marked(reply: str, kind: str, question: str) -> str | None:
    """What the reply marks, unless it then corrects itself."""
    if kind in (*NARROWED, "auto") and (value := _from_json(reply)):
        return value
    if reply.startswith(("{", "```")) and kind == "action":
        return None
    if not (mark := last_marked(reply, lambda statement: _answer_in(statement, kind, question))):
        return None
    return _correction(reply[mark.end :], kind, question) or mark.statement


def _correction(rest: str, kind: str, question: str) -> str | None:
    """An answer that replaces the marked one: any that follows an admitted mistake, or a marked one after a doubt."""
    *admitted, corrected = CORRECTION.split(rest)
    if admitted and kind != "text" and re.search(r"\b(?:is|be|are|get)\b|['’]s|[:=]", corrected):
        return statement_of(corrected.lstrip(",.:;! "), kind, question)
    is_final = _SECOND_LOOK.search(rest) and re.search(r"(?i)\b(?:final|correct|right) answer", rest)
    return _marked(corrected, kind, question) if admitted or is_final else None


def _from_json(reply: str) -> str | None:
    found = re.search(r"(?:^|\n)(\{.*\})\s*(?:```)?$", reply[-2000:], re.DOTALL)
    try:
        fields = json.loads(found[1], parse_float=str, parse_int=str) if found else {}
    except (ValueError, RecursionError):
        return None
    fields = {name.lower().replace(" ", "_"): value for name, value in fields.items()}
    value = next((fields[name] for name in _ANSWER_KEYS if name in fields), None)
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return None if value is None or isinstance(value, dict) else str(value)


def _unfenced(reply: str) -> str:
    return re.sub(r"^```(?:\w+\n)?", "", reply).strip("`\n ")
