"""Compares dates and times of day as such, whatever their spelling.

Where a dataset's golds show the order of day and month, `data.dates` adds the ISO spelling to a gold like `03/04/2021`.
"""

import re
from datetime import datetime

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|(?:nov|dec)(?:ember)?)\b\.?"
)
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_NUMERIC = re.compile(r"(?<![\d/.-])(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|(?<=/)\d\d)(?![\d/-]|\.\d)")
_DATE = (
    rf"(?:(?:mon|tues|wednes|thurs|fri|satur|sun)day,? )?(?:\d{{4}}[-/]\d\d?[-/]\d\d?|{_NUMERIC.pattern}"
    rf"|{_MONTH} {_DAY}(?:,? \d{{4}})?|{_DAY}(?: of | |-){_MONTH}(?:(?:,? |-)\d{{4}})?|{_MONTH},? \d{{4}})"
)
_TIME = r"(?:\d{1,2}(?::\d\d){0,2} ?[ap]\.?m\b\.?|\d{1,2}(?::\d\d){1,2})"
MOMENT = re.compile(rf"\b(?:{_DATE}(?:(?:,? | at |t){_TIME})?|{_TIME})(?![\w:])", re.IGNORECASE)
"""A date, a time of day, or both."""
_HALF_OF_DAY = re.compile(r" ?[ap]\.?m\b\.?", re.IGNORECASE)
_FORMAT = re.compile(r"\b(dd(?=\Wmm\Wyy)|mm(?=\Wdd\Wyy))", re.IGNORECASE)


def is_moment(text: str) -> bool:
    return bool(MOMENT.fullmatch(text))


def same_moment(answer: str, gold: str, question: str = "") -> bool:
    """Both must give the same parts. Where day and month could be swapped, the question's own dates settle it."""
    if not (is_moment(answer) and is_moment(gold)):
        return False
    order = _day_first(question)
    if order is None and _is_ambiguous(answer) != _is_ambiguous(gold):
        return False
    # The gold `3:30` does not say which half of the day it means, and `03:30` does.
    spellings = (
        [answer] if _HALF_OF_DAY.search(gold) or gold.startswith("0") else [answer, _HALF_OF_DAY.sub("", answer)]
    )
    wanted = _read(gold, order)
    return bool(wanted) and any(_read(each, order) == wanted for each in spellings)


def _day_first(question: str) -> bool | None:
    """Whether the question's dates, or the format that it asks for, begin with the day. None unless it is clear."""
    shown = {found.lower() == "dd" for found in _FORMAT.findall(question)}
    pairs = ((int(found[1]), int(found[3])) for found in _NUMERIC.finditer(question))
    shown |= {first > 12 for first, second in pairs if min(first, second) <= 12 < max(first, second) <= 31}
    return shown.pop() if len(shown) == 1 else None


def _is_ambiguous(text: str) -> bool:
    found = _NUMERIC.search(text)
    return bool(found and int(found[1]) != int(found[3]) and max(int(found[1]), int(found[3])) <= 12)


def _read(text: str, day_first: bool | None = None) -> list[datetime]:
    """The moment under two different defaults, so that two texts are equal only if they leave out the same parts."""
    from dateutil import parser

    swapped = bool(day_first and _NUMERIC.search(text))
    defaults = datetime(2000, 1, 1, 0), datetime(2004, 3, 3, 1)
    try:
        return [parser.parse(text.lower(), default=default, dayfirst=swapped) for default in defaults]
    except (ValueError, OverflowError):
        return []
