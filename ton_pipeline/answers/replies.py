"""The one reader of replies, for `ton score`, the reward and the evaluation.

It first finds the *statement* of the final answer: what the reply marks as such, or else the line that opens it with an
answer, or else its closing sentence. `statements.readings` then narrows that to the answer.
"""

import json
import re
from collections.abc import Iterator

from ton_pipeline.answers.choices import labelled, options_in
from ton_pipeline.answers.marks import CORRECTION, SENTENCE_END, last_marked, on_single_lines
from ton_pipeline.answers.numbers import has_value, is_mathematics
from ton_pipeline.answers.statements import EMPHASIS, YES_OR_NO, readings, without_emphasis
from ton_pipeline.answers.text import unwrapped

NARROWED = ("number", "choice", "text")
"""The kinds whose answer can be picked out of a sentence. `auto` stands for the likeliest of them."""
MAX_CHARACTERS = 20_000
"""Of a longer reply, only the end is read."""
_THOUGHT_ENDS = re.compile(r"</(?:think|thinking|seed:think)>|\[/THINK\]|<\|end_of_thought\|>|◁/think▷")
_THOUGHT_BEGINS = re.compile(r"<(?:think|thinking|seed:think)>|\[THINK\]|<\|begin_of_thought\|>|◁think▷")
_ASIDE = re.compile(
    r"\W*(?:let me know|i hope|hope (?:this|that)|feel free|would you|do you|if you|is there anything|note\b|check"
    r"|verif|to (?:check|verify|confirm)|(?:we|you) can (?:check|verify)|double-check|this (?:matches|confirms|checks)"
    r"|indeed)|[\W_]*$",
    re.IGNORECASE,
)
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
    return next((each for each in _unmarked(reply, kind, question) if _answer_in(each, kind, question)), None)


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
    *admitted, corrected = CORRECTION.split(reply[mark.end :])
    if admitted and kind != "text" and re.search(r"\b(?:is|be|are|get)\b|['’]s|[:=]", corrected):
        return statement_of(corrected.lstrip(",.:;! "), kind, question) or mark.statement
    if admitted and (later := _marked(corrected, kind, question)):
        return later
    return mark.statement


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


def _unmarked(reply: str, kind: str, question: str) -> Iterator[str]:
    """The sentences that may state the answer, the likeliest first."""
    lines = [re.sub(r"^(?:#+|[-•>]|\d+\.) +(?=\S)", "", line.strip()) for line in reply.splitlines() if line.strip()]
    sentences = [each.strip() for line in lines[:1] + lines[1:][-20:] for each in SENTENCE_END.split(line)]
    sentences = [each for each in sentences if each]
    said = [each for each in sentences if not _ASIDE.match(each)] or sentences
    if not said:
        return
    if len(said) > 1 and _stands_alone(said[0], kind) and not CORRECTION.search(reply):
        rivals = [each for each in said[1:] if _stands_alone(each, kind) or re.match(r"(?i)or\b|maybe|perhaps", each)]
        if not rivals or rivals[-1] == said[-1]:  # otherwise it goes through the options before it decides
            yield " or ".join(dict.fromkeys(each.rstrip(".") for each in [said[0], *rivals]))
    if len(said) > 1 and re.match(r"(?i)or\b|maybe|perhaps|it (?:could|might|may) also", said[-1]):
        yield f"{said[-2].rstrip('.')} or {said[-1]}"
    stressed = [each for each in said if _stresses_an_answer(each, kind, question)]
    if len(stressed) == 1 and stressed[0] == said[0] and not CORRECTION.search(reply):
        yield said[0]
    yield CORRECTION.split(said[-1])[-1].lstrip(",.:;! ")
    yield from stressed[-1:]
    if len(said) == 2:
        yield said[0]


def _stands_alone(sentence: str, kind: str) -> bool:
    """Whether the sentence is an answer and little else, as `42`, `B. saw` and `Yes, they may` are."""
    bare = unwrapped(without_emphasis(sentence))
    if kind in ("text", "auto") and YES_OR_NO.match(sentence):
        return True
    return bool(labelled(bare)) if kind == "choice" else has_value(bare)


def _stresses_an_answer(sentence: str, kind: str, question: str) -> bool:
    """Bold text that is no heading."""
    pieces = (found[2] for found in EMPHASIS.finditer(sentence) if not sentence[found.end() :].startswith(":"))
    pieces = (piece for piece in pieces if not re.search(r":$|^(?:step|solution|explanation)\b", piece, re.IGNORECASE))
    return any(_answer_in(piece, kind, question) for piece in pieces)
