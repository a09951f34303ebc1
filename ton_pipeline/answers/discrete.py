"""The paper's discrete match, for the kinds `number`, `text` and `choice`."""

import math
import re
import unicodedata
from decimal import Decimal

from ton_pipeline.answers.arithmetic import MAX_CHARACTERS, value_of

_WORDS = re.findall(
    r"\w+",
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty",
)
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
    "s": "秒|sec|seconds?",
    "min": "分钟|min|minutes?",
    "h": "小时|hours?",
    "": "units?|items?|objects?|shapes?|things?|个|步|尺|寸",
}
_UNIT = re.compile(
    r"(?<![a-z\\])(?P<square>square |sq\.? |平方)?(?P<cubic>cubic |立方)?"
    rf"(?:{'|'.join(f'(?P<u{index}>{names})' for index, names in enumerate(_UNITS.values()))})"
    r"\s*(?P<power>[²³23]|\^\s*[23]|\^\s*\{\s*[23]\s*\})?$"
)
_DECORATION = (
    (r"\\(?:text|textbf|mathrm|mbox|operatorname)\s*\{([^{}]*)\}", r" \1"),
    (r"\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\circ|\\degree|º", "°"),
    (r"\\%", "%"),
    (r"\\left|\\right|\\[()\[\],;! ]|\\?\$|[€£¥~]", " "),
    (r"\{,\}", ","),
    (r"^\s*\\boxed\s*\{(.*)\}[\s.]*$", r"\1"),
    (r"^\s*\*\*(.*)\*\*[\s.]*$", r"\1"),
    (r"\\pi(?=[a-z])", "π"),
)
_NAMED = re.compile(r"(?:m?\s*(?:∠|\\angle|angle)\s*\w{1,3}|[a-z]{1,3})\s*=([^=]+)")
_LABEL = re.compile(r"(?:option |choice )?\(?([a-z])(?:[).:]\s*(.*))?")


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
    if all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text) for text in (number, gold_number)):
        return Decimal(number) == Decimal(gold_number)  # floats would blur long integers
    value, gold_value = value_of(number), value_of(gold_number)
    if value is None or gold_value is None:
        return bool(gold) and _compact(answer) == _compact(gold)
    return math.isclose(value, gold_value, rel_tol=1e-12)


def match_text(answer: str, gold: str) -> bool:
    """Equal but for letter case, spacing, enclosing quotes and a closing full stop."""
    return bool(gold.strip()) and _plain(answer) == _plain(gold)


def match_choice(answer: str, gold: str) -> bool:
    """As text, and a letter may be written `B`, `(B)`, `B)` or `B. its text`, so long as no second one follows."""
    if match_text(answer, gold):
        return True
    given, wanted = _LABEL.fullmatch(_plain(answer)), _LABEL.fullmatch(_plain(gold))
    if not given or not wanted or given[1] != wanted[1]:
        return False
    return not re.search(r"^(?:[,/]|or\b|and\b)|(?:^|\s)\(?[a-h][).:](?:\s|$)|\bor \(?[a-h]\)?$", given[2] or "")


def _plain(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return text.rstrip(".!。").strip("\"'“”‘’`* ").rstrip(".!。") or text


def _undecorated(text: str) -> str:
    text = text.strip().lower()
    for pattern, plain in _DECORATION:
        text = re.sub(pattern, plain, text)
    return " ".join(text.split()).rstrip(".。 ")


def _split_unit(text: str) -> tuple[str, str]:
    unit = ""
    if found := _UNIT.search(text):
        name = next(name for index, name in enumerate(_UNITS) if found[f"u{index}"])
        power = unicodedata.normalize("NFKC", found["power"] or "").strip("^{} ")
        if not (power and name in ("°", "%")):
            power = "2" if found["square"] else "3" if found["cubic"] else power
            text, unit = text[: found.start()].strip(), name and name + power
    return (str(_WORDS.index(text)) if text in _WORDS else text), unit


def _compact(text: str) -> str:
    return re.sub(r"\{(\w)\}", r"\1", text.replace(" ", "")).replace("\\angle", "∠")
