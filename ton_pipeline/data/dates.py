"""Whether a dataset's dates give the day or the month first, as the golds themselves show it."""

import datetime
import re
from collections.abc import Iterable
from typing import Literal

from ton_pipeline.answers.accepted import write_gold

DateOrder = Literal["day first", "month first"]
_DATE = re.compile(r"([0-9]{1,2})([/.-])([0-9]{1,2})\2([0-9]{4})")


def date_order(golds: Iterable[str]) -> DateOrder | None:
    """None unless some gold has a number over 12 in one place, and none has in the other."""
    dates = [(int(found[1]), int(found[3])) for gold in golds if (found := _DATE.fullmatch(gold))]
    day_first, month_first = any(a > 12 for a, _ in dates), any(b > 12 for _, b in dates)
    if day_first == month_first:
        return None
    return "day first" if day_first else "month first"


def with_iso_spelling(gold: str, order: DateOrder | None) -> str:
    """A date that could be read either way also accepts its ISO spelling, from which the scorer takes its meaning."""
    if not order or not (found := _DATE.fullmatch(gold)):
        return gold
    first, second, year = int(found[1]), int(found[3]), int(found[4])
    if not (year and first != second and 1 <= min(first, second) <= max(first, second) <= 12):
        return gold
    month, day = (second, first) if order == "day first" else (first, second)
    return write_gold([gold, datetime.date(year, month, day).isoformat()])
