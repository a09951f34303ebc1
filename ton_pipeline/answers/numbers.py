"""Matches answers of the kind `number`: a value with its unit, an expression, or a tuple, range or list of those."""

import re
import unicodedata
from decimal import Decimal

from ton_pipeline.answers.expressions import MAX_CHARACTERS, as_latex, is_arithmetic, same_expression
from ton_pipeline.answers.text import unwrapped
from ton_pipeline.answers.units import NUMBER_WORDS, split_unit

_DECORATION = (
    (r"\\(?:text|textbf|mathrm|mathbf|mbox|operatorname)\s*\{([^{}]*)\}", r" \1 "),
    (r"\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\circ|\\degree", "°"),
    (r"\\%", "%"),
    (r"&(?= ?=)", ""),
    (r"(?<!\\)\$((?:[^$\\]|\\.)*)\$", r" \1 "),
    (r"\{,\}|,\\!\s*", ","),
    (r"\\left|\\right|\\displaystyle|\\q?quad|(?<!\\)\\[()\[\],;! ]|~|\\(?=\$)", " "),
    (r"^\s*(-?)\s*([$€£¥₹])([^$€£¥₹]*?)[\s.]*$", r"\1\3 \2"),
    (r"^\s*(usd|eur|gbp) ?(-?[\d.,]+)$", r"\2 \1"),
    (r"^\s*-?[1-9]\d{0,2}(?:\s+\d{3})+(?![\d/])", lambda spaced: "".join(spaced[0].split())),
    (r"\\pi(?=[a-z])", "π"),
    (r"\\pm(?![a-z])", "±"),
)
_NAME = re.compile(r"(?:m?\s*(?:∠|\\angle|angle)\s*\w{1,3}|\\[a-z]+|[a-z]{1,3}(?:_\{?\w+\}?|\([\w, ]*\))?)\s*")
_EQUALS = re.compile(r"(?<![<>!])=|≈|\\approx|∈|\\in(?![a-z])")
_INEQUALITY = re.compile(r"[<>≤≥]|\\[lg]eq?(?![a-z])")
_BASE = re.compile(r"(\d+) ?_ ?\{? ?([2-9]|1[0-6]) ?\}?")
_PLAIN = r"\d+(?:,\d{3})*(?:\.\d+)?"
_JOINED = {
    "-": re.compile(rf"{_PLAIN}(?:\s*(?:[-–—−]|to)\s*{_PLAIN})+"),
    "/": re.compile(r"\d+/\d+/\d+"),
    ":": re.compile(r"\d+(?:\s*:\s*\d+)+"),
}
_LIST_TOKEN = re.compile(r"[()\[\]{}]|(?<![\d.])\d{1,3}(?:,\d{3})+(?![\d,])|(,? (?:and|or) |[,;])")
_TUPLE_TOKEN = {spaced: re.compile(rf"[()\[\]{{}}]|(,{' ' * spaced})") for spaced in (False, True)}
_SUPERSCRIPT = re.compile(r"[⁰¹²³⁴-⁹⁺⁻]+")
_VULGAR = re.compile(r"[¼-¾⅐-⅞]")


def match_number(answer: str, gold: str, *, ordered: bool = False) -> bool:
    """Equal in value, and in unit where both have one. A list's order counts only with `ordered`."""
    if answer == gold or max(len(answer), len(gold)) > MAX_CHARACTERS:
        return bool(gold.strip()) and answer.strip() == gold.strip()
    given, wanted = _listed(undecorated(answer)), _listed(undecorated(gold))
    if ordered and len(wanted) > 1:
        return len(given) == len(wanted) and all(map(_match_one, given, wanted))
    if len(wanted) > 1 and len(given) != len(wanted):
        return False
    # One answer may be given twice, as in `0.5 or 1/2`.
    return all(any(_match_one(each, other) for other in wanted) for each in given) and all(
        any(_match_one(each, other) for each in given) for other in wanted
    )


def has_value(text: str) -> bool:
    """It is a number, or a tuple of numbers, with or without a unit."""
    if len(text) > MAX_CHARACTERS:
        return False
    form, parts = _parts(number := split_unit(undecorated(text))[0])
    return all(map(has_value, parts)) and form[0] in "([" if form else is_arithmetic(number)


def without_noun(answer: str, question: str) -> str:
    """`5 apples`, where the question speaks of apples."""
    found = re.fullmatch(r"(.*\d) ([a-z]{3,}(?: [a-z]{3,})?)\.?", answer[:MAX_CHARACTERS].lower())
    asked = set(re.findall(r"[a-z]+", question.lower())) - NUMBER_WORDS.keys() - {"more", "less", "fewer", "not"}
    plain = found and len(answer) <= MAX_CHARACTERS and not has_value(answer) and asked.issuperset(found[2].split())
    return found[1] if found and plain else answer


def is_mathematics(text: str) -> bool:
    """It is a number, an expression, or a tuple, range or list of those, with no words around it."""

    def is_one(member: str) -> bool:
        form, parts = _parts(number := split_unit(member)[0])
        return all(map(is_one, parts)) if form else as_latex(number) is not None

    return len(text) <= MAX_CHARACTERS and all(map(is_one, _listed(undecorated(text))))


def undecorated(text: str) -> str:
    """In lower case, without LaTeX's delimiters and spacing, and with a currency sign after its number."""
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", _VULGAR.sub(r" \g<0>", unwrapped(text).replace("º", "°")))
    text = unicodedata.normalize("NFKC", text).replace("⁄", "/").lower()
    for pattern, plain in _DECORATION:
        text = re.sub(pattern, plain, text)
    return " ".join(text.split()).rstrip(".。, ")


def _match_one(answer: str, gold: str) -> bool:
    if not _EQUALS.search(gold):
        answer = _result(answer)
    elif not _EQUALS.search(answer):
        gold = _result(gold)
    (number, unit), (gold_number, gold_unit) = _split(undecorated(answer)), _split(undecorated(gold))
    if not gold or (unit and gold_unit and unit != gold_unit):
        return False
    if _compact(answer) == _compact(gold) or (_compact(number) == _compact(gold_number) and as_latex(number)):
        return True
    (form, parts), (gold_form, gold_parts) = _parts(number), _parts(gold_number)
    if (form or gold_form) and not _INEQUALITY.search(number + gold_number):  # an inequality may equal an interval
        return form == gold_form and all(map(match_number, parts, gold_parts))
    if bool(_EQUALS.search(number)) != bool(_EQUALS.search(gold_number)):
        return False  # the library would take `5x - y = 7` for 7
    if {unit, gold_unit} == {"%", ""}:
        percent, share = (number, gold_number) if unit else (gold_number, number)
        if same_expression(_hundredths(percent), share):
            return True
    return same_expression(number, gold_number)


def _hundredths(percent: str) -> str:
    is_decimal = re.fullmatch(r"-?[0-9]+(?:\.[0-9]+)?", percent)
    return format(Decimal(percent).scaleb(-2), "f") if is_decimal else f"({percent})/100"


def _result(text: str) -> str:
    """The value in `x = 5` or `2 + 3 = 5`. Any other equation stays whole."""
    first, *rest = _EQUALS.split(text)
    return rest[-1].strip() if rest and (_NAME.fullmatch(first) or is_arithmetic(first) or has_value(first)) else text


def _split(text: str) -> tuple[str, str]:
    """The base of a numeral such as `52_8` counts as its unit."""
    return (found[1], f"base {found[2]}") if (found := _BASE.fullmatch(text)) else split_unit(text)


def _listed(text: str) -> list[str]:
    """The members of a list or a set, with both values of a `±`. Anything else is its one member."""
    if found := re.fullmatch(r"\\?\{((?:[^{}]|\{[^{}]*\})*?)\\?\}", text):
        text = found[1]
    members = _split_outside_brackets(text, _LIST_TOKEN)
    return [each.replace("±", sign) for each in members for sign in ("+-" if each.count("±") == 1 else "±")]


def _parts(text: str) -> tuple[str, list[str]]:
    """The punctuation and the members of a tuple, an interval, a range, a date or a time, which are not arithmetic."""
    if found := re.fullmatch(r"([(\[])((?:[^()\[\]]|\([^()]*\))+)([)\]])", text):
        members = _split_outside_brackets(found[2], _TUPLE_TOKEN[", " in found[2]])
        if len(members) > 1:
            return found[1] + "," * (len(members) - 1) + found[3], members
    for mark, pattern in _JOINED.items():
        if pattern.fullmatch(text):
            members = re.findall(_PLAIN, text)
            members = members[:2] if mark == ":" and members[2:] == ["00"] else members
            return mark * (len(members) - 1), members
    return "", []


def _split_outside_brackets(text: str, tokens: re.Pattern[str]) -> list[str]:
    """`tokens` finds brackets, and in its group a separator."""
    members, start, depth = [], 0, 0
    for token in tokens.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[1] and depth == 0:
            members.append(text[start : token.start()].strip())
            start = token.end()
    return [*members, text[start:].strip()]


def _compact(text: str) -> str:
    """Without the spaces and braces that change nothing."""
    return re.sub(r"(?<=[_^])\{(\w)\}", r"\1", re.sub(r"(?<!\d) | (?!\d)", "", text)).replace("\\angle", "∠")
