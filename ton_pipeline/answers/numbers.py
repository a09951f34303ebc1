"""Matches answers of the kind `number`."""

import math
import re
import unicodedata
from decimal import Decimal

from ton_pipeline.answers.arithmetic import MAX_CHARACTERS, value_of
from ton_pipeline.answers.text import unwrapped

_SMALL = re.findall(
    r"\w+",
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen",
)
_TENS = re.findall(r"\w+", "twenty thirty forty fifty sixty seventy eighty ninety")
_WORDS = {
    word: str(value)
    for value, word in enumerate([*_SMALL, *(f"{t} {u}".strip() for t in _TENS for u in ["", *_SMALL[1:10]])])
} | {"one hundred": "100", "one thousand": "1000"}
_CURRENCIES = {"$": "dollars?|usd", "€": "euros?|eur", "£": "gbp", "¥": "yen|yuan|元", "₹": "rupees?"}
_UNITS = {
    "°": "°|度|degrees?|deg",
    "%": "%|percent",
    "mm": "mm|毫米|millimet(?:er|re)s?",
    "cm": "cm|厘米|centimet(?:er|re)s?",
    "dm": "dm|分米|decimet(?:er|re)s?",
    "km": "km|千米|公里|kilomet(?:er|re)s?",
    "m": "m|米|met(?:er|re)s?",
    "in": "in|inch(?:es)?",
    "ft": "ft|feet|foot",
    "yd": "yd|yards?",
    "nmi": "海里|nautical miles?",
    "mi": "mi|miles?",
    "kg": "kg|千克|kilograms?",
    "g": "g|克|grams?",
    "mg": "mg|milligrams?",
    "lb": "lbs?|pounds?",
    "oz": "oz|ounces?",
    "ml": "ml|millilit(?:er|re)s?",
    "l": "(?<= )l|lit(?:er|re)s?",
    "s": "秒|sec|seconds?|(?<= )s",
    "min": "分钟|min|minutes?",
    "h": "小时|hours?|(?<= )h",
    "day": "days?",
    "week": "weeks?",
    "month": "months?",
    "year": "years?",
    "km/h": "km/h|kph",
    "m/s": "m/s",
    "mph": "mph",
    "°c": "° ?c|degrees celsius",
    "°f": "° ?f|degrees fahrenheit",
    # Without a space before it, a single letter is a variable.
    "v": "(?<= )v|volts?",
    "a": "(?<= )a|amps?|amperes?",
    "w": "(?<= )w|watts?",
    "n": "(?<= )n|newtons?",
    "j": "(?<= )j|joules?",
    "ω": "(?<= )ω|ohms?",
    "hz": "hz|hertz",
    "pa": "pa|pascals?",
    "cent": "¢|cents?",
    **{sign: f"{re.escape(sign)}|{names}" for sign, names in _CURRENCIES.items()},
    "": "units?|items?|objects?|shapes?|things?|个|步|尺|寸",
}
_UNIT = re.compile(
    r"(?<![a-z\\])(?P<square>square |sq\.? |平方)?(?P<cubic>cubic |立方)?"
    rf"(?:{'|'.join(f'(?P<u{index}>{names})' for index, names in enumerate(_UNITS.values()))})"
    r"\s*(?P<power>[23]|\^\s*[23]|\^\s*\{\s*[23]\s*\})?$"
)
_DECORATION = (
    (r"\\(?:text|textbf|mathrm|mbox|operatorname)\s*\{([^{}]*)\}", r" \1"),
    (r"\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\circ|\\degree", "°"),
    (r"\\%", "%"),
    (r"(?<!\\)\$((?:[^$\\]|\\.)*)\$", r" \1 "),
    (r"\\left|\\right|\\[()\[\],;! ]|~|\\(?=\$)", " "),
    (r"^\s*(-?)\s*([$€£¥₹])([^$€£¥₹]*?)[\s.]*$", r"\1\3 \2"),
    (r"^\s*(usd|eur|gbp) ?(-?[\d.,]+)$", r"\2 \1"),
    (r"\{,\}", ","),
    (r"\\pi(?=[a-z])", "π"),
)
_NAMED = re.compile(r"(?:m?\s*(?:∠|\\angle|angle)\s*\w{1,3}|[a-z]{1,3})\s*=([^=]+)")
_PLAIN = r"\d+(?:,\d{3})*(?:\.\d+)?"
_TUPLE = re.compile(r"([(\[])((?:[^()\[\],]|\([^(),]*\))+(?:,(?:[^()\[\],]|\([^(),]*\))+)+)([)\]])")
_JOINED = {
    "-": re.compile(rf"{_PLAIN}(?:\s*(?:[-–—−]|to)\s*{_PLAIN})+"),
    "/": re.compile(r"\d+/\d+/\d+"),
    ":": re.compile(r"\d+(?:\s*:\s*\d+)+"),
}
_SUPERSCRIPT = re.compile(r"[⁰¹²³⁴-⁹⁺⁻]+")
_VULGAR = re.compile(r"[¼-¾⅐-⅞]")


def match_number(answer: str, gold: str) -> bool:
    """Equal in value, and in unit where both have one. What has no value must be written alike."""
    if max(len(answer), len(gold)) > MAX_CHARACTERS:
        return answer.strip() == gold.strip()
    answer, gold = _undecorated(answer), _undecorated(gold)
    if "=" not in gold and (named := _NAMED.fullmatch(answer)):
        answer = named[1].strip()
    (number, unit), (gold_number, gold_unit) = _split_unit(answer), _split_unit(gold)
    if unit and gold_unit and unit != gold_unit:
        return False
    (form, parts), (gold_form, gold_parts) = _parts(number), _parts(gold_number)
    if form or gold_form:
        return form == gold_form and all(map(match_number, parts, gold_parts))
    value, gold_value = value_of(number), value_of(gold_number)
    if value is None or gold_value is None:
        return bool(gold) and _compact(answer) == _compact(gold)
    if {unit, gold_unit} == {"%", ""} and math.isclose(value * (0.01 if unit else 100), gold_value, rel_tol=1e-12):
        return True
    if all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text) for text in (number, gold_number)):
        return Decimal(number) == Decimal(gold_number)  # floats would blur long integers
    return math.isclose(value, gold_value, rel_tol=1e-12)


def without_noun(answer: str, question: str) -> str:
    """`5 apples`, where the question speaks of apples."""
    found = re.fullmatch(r"(.*\d) ([a-z]{3,}(?: [a-z]{3,})?)\.?", answer[:MAX_CHARACTERS].lower())
    asked = set(re.findall(r"[a-z]+", question.lower())) - _WORDS.keys() - {"more", "less", "fewer", "not"}
    plain = found and len(answer) <= MAX_CHARACTERS and not has_value(answer) and asked.issuperset(found[2].split())
    return found[1] if found and plain else answer


def has_value(text: str) -> bool:
    """It is a number, or a tuple of numbers, with or without a unit."""
    if len(text) > MAX_CHARACTERS:
        return False
    form, parts = _parts(number := _split_unit(_undecorated(text))[0])
    return all(map(has_value, parts)) and form[0] in "([" if form else value_of(number) is not None


def _parts(text: str) -> tuple[str, list[str]]:
    """The punctuation and the members of a tuple, an interval, a range, a date or a time, which are not arithmetic."""
    if found := _TUPLE.fullmatch(text):
        members = re.split(r",\s+" if ", " in found[2] else ",", found[2])
        return found[1] + "," * (len(members) - 1) + found[3], members
    for mark, pattern in _JOINED.items():
        if pattern.fullmatch(text):
            members = re.findall(_PLAIN, text)
            members = members[:2] if mark == ":" and members[2:] == ["00"] else members
            return mark * (len(members) - 1), members
    return "", []


def _undecorated(text: str) -> str:
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", _VULGAR.sub(r" \g<0>", unwrapped(text).replace("º", "°")))
    text = unicodedata.normalize("NFKC", text).replace("⁄", "/").lower()
    for pattern, plain in _DECORATION:
        text = re.sub(pattern, plain, text)
    return " ".join(text.split()).rstrip(".。 ")


def _split_unit(text: str) -> tuple[str, str]:
    unit = ""
    if found := _UNIT.search(text):
        name = next(name for index, name in enumerate(_UNITS) if found[f"u{index}"])
        power = (found["power"] or "").strip("^{} ")
        if not (power and name in ("°", "%")):
            power = "2" if found["square"] else "3" if found["cubic"] else power
            text, unit = text[: found.start()].strip(), name and name + power
    return _WORDS.get(text.replace("-", " "), text), unit


def _compact(text: str) -> str:
    return re.sub(r"\{(\w)\}", r"\1", text.replace(" ", "")).replace("\\angle", "∠")
