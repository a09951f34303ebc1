"""Reads and compares a model's answers where there is no gold, and so no kind of answer."""

import re

from ton_pipeline.answers.choices import labelled, options_in
from ton_pipeline.answers.matching import matches
from ton_pipeline.answers.numbers import is_mathematics
from ton_pipeline.answers.replies import final_answer, marked_answer, reply_of
from ton_pipeline.answers.statements import YES_OR_NO

FEW_WORDS, MOST_WORDS = 5, 30
"""The length of a short answer: of one that stands in a sentence, and of one that the reply marks."""
_WANTS_PROSE = re.compile(
    r"(?:^|[.?!:\n] *|\b(?:please|you|me) )(?:write|rewrite|draft|compose|explain|describe|summari[sz]e|translate"
    r"|discuss|suggest|brainstorm|outline|compare|review|tell me (?:about|a)|why|how (?:do|does|can|should|to))\b",
    re.IGNORECASE,
)
_WANTS_A_VALUE = re.compile(r"\b(?:how (?:many|much)|what is the|calculate|compute|solve|evaluate)\b", re.IGNORECASE)


def asks_for_short_answer(question: str) -> bool:
    """False for a request whose wording asks for prose, such as an email or an explanation, and for nothing else."""
    return not _WANTS_PROSE.search(question) or bool(_WANTS_A_VALUE.search(question) or options_in(question))


def short_answer(reply: str, question: str) -> str | None:
    """The final answer of a reply or a whole completion. None where it has no short one, as an email has not."""
    if marked := marked_answer(reply, "auto", question):
        return marked if len(marked.split()) <= MOST_WORDS or is_mathematics(marked) else None
    text = reply_of(reply) or ""
    is_brief = len(text.split()) <= FEW_WORDS
    if not (is_brief or asks_for_short_answer(question)) or not (answer := final_answer(reply, "auto", question)):
        return None
    # The last words of a long reply are not its answer just because they are few.
    is_calculated = is_mathematics(answer) and (_WANTS_A_VALUE.search(question) or re.search(r"\d", question))
    is_value = is_calculated or YES_OR_NO.match(answer) or options_in(question)
    stands_out = len(text.split()) <= MOST_WORDS or f"*{answer}*" in text or text.endswith(f"\n{answer}")
    return answer if is_value or (stands_out and len(answer.split()) <= FEW_WORDS) else None


def same_answer(one: str, other: str, question: str) -> bool:
    """Whether two short answers mean the same. An empty one equals nothing."""
    if not (one.strip() and other.strip()):
        return False
    if one == other:
        return True
    names_an_option = options_in(question) and (labelled(one) or labelled(other))
    kinds = ["choice"] if names_an_option else ["text", "number"]
    return any(matches(kind, *pair, question) for kind in kinds for pair in ((one, other), (other, one)))
