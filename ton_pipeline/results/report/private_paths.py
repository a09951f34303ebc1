"""Reports and exports are handed round, so they show a file's name and not where it lies on the author's machine."""

import re
from typing import Any

_OUTSIDE = r"(?:~[\w.-]*|\.\.|[A-Za-z]:)?[/\\]"
"""The start of a path that is not inside the project."""


def name_only(value: Any) -> Any:
    """A path outside the project is cut to its last part, also within lists and dicts. Any other value stays."""
    if isinstance(value, dict):
        return {key: name_only(item) for key, item in value.items()}
    if isinstance(value, list):
        return [name_only(item) for item in value]
    if isinstance(value, str) and re.match(_OUTSIDE, value):
        return re.split(r"[/\\]", value.rstrip("/\\"))[-1]
    return value


def mentions_a_path(sentence: str) -> bool:
    return bool(re.search(rf"""(?:^|[\s"'`(]){_OUTSIDE}""", sentence))
