"""Separates a number from its unit, and reads numbers that are written in words."""

import re

_SMALL = re.findall(
    r"\w+",
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen",
)
_TENS = re.findall(r"\w+", "twenty thirty forty fifty sixty seventy eighty ninety")
NUMBER_WORDS = {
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


def split_unit(text: str) -> tuple[str, str]:
    """The number and the name of its unit, which is empty where it has none. The text is in lower case."""
    unit = ""
    if (found := _UNIT.search(text)) and not re.search(r"[-+*/=^] ?$", text[: found.start()]):  # `n + m` has no unit
        name = next(name for index, name in enumerate(_UNITS) if found[f"u{index}"])
        power = (found["power"] or "").strip("^{} ")
        if not (power and name in ("°", "%")):
            power = "2" if found["square"] else "3" if found["cubic"] else power
            text, unit = text[: found.start()].strip(), name and name + power
    return NUMBER_WORDS.get(text.replace("-", " "), text), unit
