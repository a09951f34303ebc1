"""Picks the sentences that may state the answer of a reply which marks none."""

import re
from collections.abc import Callable, Iterator

from ton_pipeline.answers.choices import labelled
from ton_pipeline.answers.marks import CORRECTION, SENTENCE_END
from ton_pipeline.answers.numbers import has_value
from ton_pipeline.answers.statements import EMPHASIS, YES_OR_NO, without_emphasis
from ton_pipeline.answers.text import unwrapped

LAST_LINES = 20
_ASIDE = re.compile(
    r"\W*(?:let me know|i hope|hope (?:this|that)|feel free|would you|do you|if you|is there anything|note\b|check"
    r"|verif|to (?:check|verify|confirm)|(?:we|you) can (?:check|verify)|double-check|this (?:matches|confirms|checks)"
    r"|indeed)|\(\w+ \w+ .*\)$|[\W_]*$",
    re.IGNORECASE,
)
"""A courtesy, a check or a remark in brackets, which may follow the answer."""
_ANOTHER_GUESS = re.compile(r"or\b|maybe|perhaps|it (?:could|might|may) also", re.IGNORECASE)
_EXPLAINING = re.compile(r"\W*(?:(?:step-by-step )?(?:explanation|reasoning|breakdown)|here['’]s (?:why|how))", re.I)
_CONCLUDING = re.compile(r"\W*(?:so|thus|therefore|hence)\b|.*=", re.IGNORECASE)
_BULLET = re.compile(r"^(?:#+|[-•>]|\d+\.) +(?=\S)")
_CLOSING_LIST = re.compile(r"(?:\n(?:[-•*]|\d+\.) +[^\s:=]+(?: [^\s:=]+){0,2} *){2,}$")
_CLOSING_FENCE = re.compile(r"```\w*\n([^`]+)```$")


def candidates(reply: str, kind: str, question: str, read: Callable[[str], str | None]) -> Iterator[str]:
    """The likeliest comes first. `read` gives the answer in a sentence, if it has one."""
    if fenced := _CLOSING_FENCE.search(reply[-2000:]):
        yield fenced[1].strip()
    if listed := _CLOSING_LIST.search(reply[-2000:]):
        yield ", ".join(item.split(maxsplit=1)[1] for item in listed[0].strip().splitlines())
    if not (said := _sentences(reply)):
        return
    if len(said) > 1 and not CORRECTION.search(reply):
        yield from _opening_answer(said, kind, question, read)
    if len(said) > 1 and _ANOTHER_GUESS.match(said[-1]):
        yield f"{said[-2].rstrip('.')} or {said[-1]}"
    yield CORRECTION.split(said[-1])[-1].lstrip(",.:;! ")
    yield from [each for each in said if _stresses_an_answer(each, read)][-1:]
    if len(said) == 2 or len(said[-1].split()) <= 4:
        yield from said[-2:-1]


def _sentences(reply: str) -> list[str]:
    """Those of the first line and of the last ones, without asides."""
    lines = [_BULLET.sub("", line.strip()) for line in reply.splitlines() if line.strip()]
    kept = lines[:2] + lines[2:][-LAST_LINES:]
    sentences = [each.strip().rstrip("!") for line in kept for each in SENTENCE_END.split(line) if each.strip()]
    return [each for each in sentences if not _ASIDE.match(each)] or sentences


def _opening_answer(said: list[str], kind: str, question: str, read: Callable[[str], str | None]) -> Iterator[str]:
    """The first sentence, where the reply gives its answer before its reasons."""
    first, last = said[0], said[-1]
    if _stands_alone(first, kind):
        rivals = [each for each in said[1:] if _stands_alone(each, kind) or _ANOTHER_GUESS.match(each)]
        if not rivals or rivals[-1] == last:  # otherwise it goes through the options before it decides
            yield " or ".join(dict.fromkeys(each.rstrip(".") for each in [first, *rivals]))
    if _EXPLAINING.match(said[1]) and not _CONCLUDING.match(last):
        yield first
    if [each for each in said if _stresses_an_answer(each, read)] == [first]:
        lead = _words_shared(first, question) - _words_shared(last, question)
        if lead > 0 or (lead == 0 and not _CONCLUDING.match(last)):
            yield first


def _stands_alone(sentence: str, kind: str) -> bool:
    """Whether the sentence is an answer and little else, as `42`, `B. saw` and `Yes, they may` are."""
    bare = unwrapped(without_emphasis(sentence))
    if kind in ("text", "auto") and YES_OR_NO.match(sentence):
        return True
    if kind == "choice":
        return bool(labelled(re.sub(r" is (?:the )?(?:correct|right)\b.*", "", bare)))
    return has_value(bare)


def _stresses_an_answer(sentence: str, read: Callable[[str], str | None]) -> bool:
    """Whether it has bold text that is no heading and can be an answer."""
    pieces = (found[2] for found in EMPHASIS.finditer(sentence) if not sentence[found.end() :].startswith(":"))
    return any(read(piece) for piece in pieces if not re.search(r"(?i):$|^(?:step|solution|explanation)\b", piece))


def _words_shared(sentence: str, question: str) -> int:
    """With the question's last sentence, by their first four letters. An answer tends to repeat what was asked."""
    asked = SENTENCE_END.split(question.strip())[-1]
    one, other = ({word[:4] for word in re.findall(r"\w{3,}", text.lower())} for text in (sentence, asked))
    return len(one & other)
