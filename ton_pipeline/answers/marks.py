"""Finds where a reply marks its answer: in tags, in boxes, or after words such as "the answer is"."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ton_pipeline.answers.quantities import HEDGE

CORRECTION = re.compile(
    r"\b(?:(?:that|this|which|it)(?: is| was|['’]s) (?:wrong|incorrect|not (?:right|correct)"
    r"|an? (?:mistake|slip|error))|i (?:made an? \w* ?(?:mistake|error|slip)|was wrong|mis\w+|forgot)|my mistake|oops"
    r"|sorry|scratch that|on second thought|correction(?=\W*:)|actually(?=,| it\b)|wait,? no|no,? wait)\b",
    re.IGNORECASE,
)
"""Words that admit a mistake in what came before."""
SENTENCE_END = re.compile(
    r"(?<!\b[A-Z]\.)(?<!\b(?:St|Mr|Ms|Dr|Mt|vs)\.)(?<!\b(?:Mrs|Jan|Feb|Mar|Apr|Aug|Sep|Oct|Nov|Dec)\.)(?<=[.!?])\s+(?=[*($]*[A-Z\d])|(?<=[.!?]\*\*)\s+(?=[A-Z])|(?<=。)"
)
"""It is not after an abbreviation, or an option's letter."""
_MOVING_ON = re.compile(
    r"\b(?:so|thus|therefore|hence|then|final(?:ly)?|total|but|step|instead|wait|no|however|gives|giving|get)\b"
    r"|\.\s+(?!.*\b(?:answer|other|another|second|also|and)\b)\w+ \w+",
    re.IGNORECASE,
)
"""Words between two marks that make the first a step on the way."""
_DENIAL = re.compile(r"\b(?:not|instead of|rather than)[\s$\\(\[*]*$", re.IGNORECASE)
_RIVAL_AFTER = re.compile(
    r"(?:[\s$,.(*]|\\[)\]]|\\text\{)*(?i:or),? (?:(?:maybe|perhaps|possibly|it|is|could|might|be) )*[\s}$*(\\]*"
    r"(-?\d[\d.,/]*\d%?|-?\d%?|[A-J]\b)(?! [a-z]{3,}s\b)"
)
"""A number or a letter outside the mark, as in `\\boxed{6} or maybe 7`."""
_ALSO_POSSIBLE = re.compile(r"\W*(?:\w+ ){0,2}(?:also|equally|too|as well)\b")
_RIVAL_BEFORE = re.compile(r"\beither (\S+) or [\s$\\(]*$", re.IGNORECASE)
_TAGGED = re.compile(r"<(answer|action)>((?:(?!<\1>).)*?)</\1>", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*(?:\{|(-?[\w.]*\w))")
_LABELS = "answer|antwort|réponse|respuesta|resposta|risposta|antwoord|odpowiedź|jawaban|cevap|ответ|उत्तर|الإجابة"
_MARKER = re.compile(
    rf"\b(?:{_LABELS})(?: final[e]?)?[*_\"]* ?[:：=]|\b(?:{_LABELS})(?: final[e]?)? (?:ist|lautet|est|es|é|è)\b:?"
    r"|\b(?:answer(?: to [^.\n]{1,80}?)?|(?:correct|right|best) (?:option|choice)|final result)[*_]*"
    r" (?:is|would be|should be|must be)\b[*_]*:?"
    r"|^[#* ]*(?:final )?answer[*_ ]*$|^[#* ]*(?:final result|result|conclusion)[*_]*:"
    r"|(?:答案|答え|정답)[*]*(?:[是为為は은][:：]?|[:：])|答[:：]|故选[:：]?|^####(?!#)(?=[^\n]*\Z| *[-$]?[\d.,]+ *$)",
    re.IGNORECASE | re.MULTILINE,
)
"""Such as `**Answer:**`, "the correct option is", a heading "Final Answer", and GSM8K's `####`."""
_DISPLAY = re.compile(r"\\\[.{0,1000}?\\\]|\$\$.{0,1000}?\$\$", re.DOTALL)
_NEAR = 200
"""Marks that are further apart, in characters, belong to different steps of the working."""


class Mark(NamedTuple):
    start: int
    end: int
    statement: str


def last_marked(reply: str, read: Callable[[str], str | None]) -> Mark | None:
    """The reply's final mark, joined with any that stand beside it. `read` gives the answer in a statement, if any."""
    for found in (_tagged(reply), _boxed(reply), _announced(reply, read)):
        marks = [each for each in found if each.statement and not _DENIAL.search(reply[: each.start][-30:])]
        if marks:
            return _joined(reply, marks, read)
    return None


def on_single_lines(text: str) -> str:
    """With each displayed formula on one line."""
    return _DISPLAY.sub(lambda formula: " ".join(formula[0].split()), text)


def _tagged(reply: str) -> Iterator[Mark]:
    return (Mark(*found.span(), found[2].strip()) for found in _TAGGED.finditer(reply))


def _boxed(reply: str) -> Iterator[Mark]:
    end = 0
    for found in _BOX.finditer(reply):
        if found.start() < end:  # a box inside a box
            continue
        if found[1]:
            yield Mark(*found.span(), found[1])
        elif (closing := _closing_brace(reply, found.end())) is not None:
            end = closing + 1
            content = reply[found.end() : closing].strip()
            yield Mark(found.start(), end, re.sub(r"^\\(?:text|textbf|mathrm)\{([^{}]*)\}$", r"\1", content).strip())
        else:
            return


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return None


def _announced(reply: str, read: Callable[[str], str | None]) -> Iterator[Mark]:
    """A statement is the sentence after its marker. One that only opens a long working is none."""
    for found in list(_MARKER.finditer(reply))[-10:]:
        rest = re.sub(r"^[*_]+(?=\s)", "", reply[found.end() :]).lstrip()
        line, _, below = rest.partition("\n")
        if line.rstrip("* ").endswith(":") and below.strip():
            line, _, below = f"{line} {below.lstrip()}".partition("\n")
        statement, *later = [line] if line.startswith(("{", "[")) else SENTENCE_END.split(line)
        if later and re.match(r"or\b|alternatively|maybe|perhaps|it (?:could|might|may)", later[0], re.IGNORECASE):
            statement = f"{statement.rstrip('.')} or {later[0]}"
        opens_working = len(statement.split()) > 4 and "**" not in statement and len(below.split()) > 25
        if not opens_working and read(statement):
            yield Mark(found.start(), len(reply) - len(rest) + len(statement), statement.strip().rstrip("!"))


def _joined(reply: str, marks: list[Mark], read: Callable[[str], str | None]) -> Mark:
    """Marks side by side are one answer: several roots, or rivals. A correction or a further step sets one aside."""
    group, rivals = [marks.pop()], False
    for earlier in reversed(marks):
        between = reply[earlier.end : group[0].start]
        hedged = bool(HEDGE.search(between[-_NEAR // 2 :]) or _ALSO_POSSIBLE.match(reply, group[0].end))
        moved_on = len(between) > _NEAR or _MOVING_ON.search(between) or earlier.end > group[0].start
        if CORRECTION.search(between) or (moved_on and not hedged):
            break
        group.insert(0, earlier)
        rivals |= hedged
    last = group[-1]
    answers = list(dict.fromkeys(read(each.statement) or each.statement for each in group))
    if rival := _RIVAL_AFTER.match(reply, last.end):
        answers, rivals = [*answers, rival[1]], True
    if rival := _RIVAL_BEFORE.search(reply[: group[0].start][-_NEAR:]):
        answers, rivals = [rival[1], *answers], True
    return last if len(answers) == 1 else last._replace(statement=(" or " if rivals else ", ").join(answers))
