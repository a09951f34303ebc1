"""Text that stays text in a spreadsheet."""

import re
from typing import Any


def inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, so that gets a leading apostrophe."""
    formula = isinstance(value, str) and re.match(r"\s*[=+@-]", value) and not re.fullmatch(r"[+-]?\d*\.?\d*", value)
    return f"'{value}" if formula else value
