"""Finds the number that a sentence gives as its answer, with its unit."""

import re
from dataclasses import dataclass

from ton_pipeline.answers.numbers import has_value, undecorated
from ton_pipeline.answers.units import NUMBER_WORDS, split_unit

HEDGE = re.compile(
    r"\b(?:or|either|between \S*\d\S* and|maybe|perhaps|possibly|alternatively|otherwise"
    r"|(?:could|might|may) (?:also )?be|if\b.{1,80}\bif)\b|或",
    re.IGNORECASE,
)
_TERM = r"(?:[^\s\d]{0,12}\d(?:[^\s,;]|,(?=\S))*|\\[a-z]\S*|[-+*/×÷^±π]|(?![aAI])[a-zA-Z](?![^\s.,]))"
_RUN = re.compile(rf"(?<!\S){_TERM}(?: {_TERM})*(?![^\s,;.])")
"""Words in a row that are numbers, operators, LaTeX commands or variables: `$1,200`, `1 1/2`, `2 \\sqrt{3} + x`."""
_IN_WORDS = re.compile(rf"\b(?:{'|'.join(w.replace(' ', '[ -]') for w in reversed(NUMBER_WORDS))})\b(?! of\b)", re.I)
_NOT_A_QUANTITY = re.compile(r"\d(?:st|nd|rd|th)\b|\d-[a-z]{3}|^[A-Za-z]{2,}-?\d")
"""`3rd`, `5-day`, `CO2`."""
_LABEL = re.compile(r"(?:\b(?:angle|step|figure|question|problem)|∠|\\angle) ?$", re.IGNORECASE)
"""What makes the next number a name, as in "angle 2"."""
_IN_BRACKETS = re.compile(r" \((or )?([^()]*)\)(?! ?[-+*/=])")
"""A remark, unless an operator follows it."""
_BOUND = re.compile(r"\bthan [^\s\d]?\d|\bor (?:more|less|fewer)\b")
_STATING = re.compile(
    r"(?:^|\b(?:is|are|was|be|equals|equal to|leav(?:es|ing))(?: also| about| approximately)?|[:=])\s*$"
)
_TOTAL = re.compile(r"\btotal (?:of )?\s*\S*\d|\d\S*(?: \w+)? (?:in total|in all|altogether|total)\b")
_SCALE = re.compile(r"dozens?|hundred|trillion|thirds?|quarters?|fifths?|tenths?|hundredths?|squared|cubed")
"""A word that changes the number before it."""


@dataclass(frozen=True)
class Quantity:
    text: str
    number: str
    """Without its unit."""
    unit: str
    before: str
    """The words since the previous quantity."""
    after: str
    """The words up to the next digit."""


def quantity_in(sentence: str, question: str) -> str | None:
    """Rivals come back joined by "or", and a list by commas. None where it is not clear which number is meant."""
    sentence = _without_working(sentence)
    if counted := re.search(r"\bhow many (dozen|hundred|quarter)s?\b", question.lower()):  # there it is only a noun
        sentence = re.sub(rf"(?<=\d) {counted[1]}s?\b", "", sentence)
    quantities = _quantities(sentence, _RUN) or _quantities(sentence, _IN_WORDS)
    if HEDGE.search(sentence):
        quantities = [*_quantities(sentence, _RUN), *_quantities(sentence, _IN_WORDS)]
    if not quantities or (_BOUND.search(sentence) and len(quantities) == 1):
        return None
    texts = list(dict.fromkeys(each.text for each in quantities))
    if len(texts) == 1:
        return texts[0]
    if HEDGE.search(sentence):
        converted = len(texts) == 2 and len({each.unit for each in quantities} - {""}) == 2  # 2 hours, or 120 minutes
        return texts[0] if converted else " or ".join(texts)
    if all(re.fullmatch(r"[^\w=]*(?:(?:\w+ )?(?:and|to) )?", each.before) for each in quantities[1:]):
        return ", ".join(texts)
    return _likeliest(quantities, question)


def _likeliest(quantities: list[Quantity], question: str) -> str | None:
    """The last result of a calculation. Without one, a number that is new, asked for, a total or stated."""
    results = [index for index, each in enumerate(quantities) if each.before.rstrip().endswith("=")]
    if results and not any(_STATING.search(each.before) for each in quantities[results[-1] + 1 :]):
        return quantities[results[-1]].text
    given = {each.number for pattern in (_RUN, _IN_WORDS) for each in _quantities(question, pattern)}
    new = [each for each in quantities if each.number not in given] or quantities
    new = [each for each in new if _is_asked_for(each, question.lower())] or new
    totals = [each for each in new if _TOTAL.search(f"{each.before} {each.text}{each.after}")] or new
    stated = {each.text for each in [each for each in totals if _STATING.search(each.before)] or totals}
    return stated.pop() if len(stated) == 1 else None


def _is_asked_for(quantity: Quantity, question: str) -> bool:
    if counted := re.search(r"\bhow many (?:more )?(\w{3})", question):
        has_no_noun = not re.match(r" \w", quantity.after) and not quantity.unit
        return has_no_noun or f" {counted[1]}" in f"{quantity.text}{quantity.after[:20]}".lower()
    return "how much" in question and quantity.unit in ("$", "€", "£")


def _without_working(sentence: str) -> str:
    """Without remarks in brackets, unless one is a rival value, and with only the result of each equation."""
    sentence = re.sub(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r" \1 ", sentence)
    sentence = re.sub(r"\\[ ,;]|~", " ", sentence)
    sentence = re.sub(r"[\u3000-\u9fff\uff0c\uff1a]", r" \g<0> ", sentence)  # Chinese has no spaces
    sentence = re.sub(r"\(([^()a-z]*,[^()a-z]*)\)", lambda found: found[0].replace(" ", ""), sentence)  # a tuple
    if re.search(r"\d", shorter := _IN_BRACKETS.sub(_as_rival, sentence)):
        sentence = shorter
    clauses = re.split(r"((?:,? (?:and|or) |[,;] ))", sentence)
    return " ".join("".join(re.sub(r".*(?:=|≈|\\approx)", " = ", clause) for clause in clauses).split())


def _as_rival(remark: re.Match[str]) -> str:
    is_another = (remark[1] or has_value(remark[2])) and re.search(r"\d", remark.string[: remark.start()])
    return f" or {remark[2]}" if is_another else ""


def _quantities(sentence: str, pattern: re.Pattern[str]) -> list[Quantity]:
    quantities, end = [], 0
    for found in pattern.finditer(sentence):
        text = found[0].rstrip(".!?:") if has_value(found[0]) else re.sub(r"(?:/[a-z]{2,})*[-\s.!?:\"]*$", "", found[0])
        if _LABEL.search(sentence[: found.start()]):
            continue
        if (pattern is _RUN and not re.search(r"[\dπ]|\\pi", text)) or _NOT_A_QUANTITY.search(text):
            continue
        unit = _unit_after(text, sentence[found.end() :]) if text == found[0] else ""
        number, name = split_unit(undecorated(text + unit)[:200])
        before, end = sentence[end : found.start()], found.end() + len(unit)
        quantities.append(
            Quantity(text + unit, number.replace(",", ""), name, before, re.split(r"\d", sentence[end:])[0])
        )
    return quantities


def _unit_after(number: str, rest: str) -> str:
    """The words that belong to the number. A noun such as "apples" does not, and a factor such as "dozen" does."""
    words = re.match(r" (?!(?:in|a) \w)([^\s.,;]+)( [^\s.,;]+)?", rest)
    if not words:
        return ""
    if _SCALE.fullmatch(words[1]):
        return f" {words[1]}"
    return next((unit for unit in (words[0], f" {words[1]}") if has_value(number + unit)), "")
