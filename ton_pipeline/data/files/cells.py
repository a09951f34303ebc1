"""A table's cells, as text and as lists."""

import ast
import json
import re
from typing import Any

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:{_QUOTED}\s*(?:,\s*)?)+\]", re.DOTALL)
_LIST_OF_NUMBERS = re.compile(r"\[\s*-?[\d.]+(?:\s*,\s*-?[\d.]+)+\s*\]")
_LABEL = re.compile(r"(?:[\w./:&#-]{1,80}(?: [\w./:&#-]{1,80}){0,2})?(?<![\u3040-\u9fff]{12})")


class Number(str):
    """A number of a JSON file, as it is written there: 1.10 is not 1.1."""

    __slots__ = ()


def is_number(cell: Any) -> bool:
    """Whether the file stores the cell as a number. A CSV file never does."""
    return isinstance(cell, Number | int | float) and not isinstance(cell, bool)


def cell_text(cell: Any) -> str:
    if isinstance(cell, list):  # JSON's numbers were read as text, which a point must not keep in quotes
        return cell_text(cell[0]) if len(cell) == 1 else f"[{', '.join(map(cell_text, cell))}]"
    if isinstance(cell, dict):
        fields = {
            key: cell_text(value) if isinstance(value, list) else value
            for key, value in cell.items()
            if value is not None
        }
        return json.dumps(fields, ensure_ascii=False, default=str)
    if isinstance(cell, bool):
        return json.dumps(cell)
    return "" if cell is None or cell != cell else str(cell)


def is_label(cell: Any) -> bool:
    """Whether a cell is empty, or is a name, a code or a date of at most three plain words."""
    text = cell_text(cell).strip()
    return bool(_LABEL.fullmatch(text)) and not (" " in text and text.endswith((".", ":")))


def as_list(cell: Any) -> list[Any] | None:
    """The items of a list, also of one that JSON, Python or NumPy has printed into a text cell."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else None
    if (text := cell.strip()) == "[]":
        return []
    if _LIST_OF_NUMBERS.fullmatch(text):
        return [Number(part.strip()) for part in text[1:-1].split(",")]
    if _LIST_OF_TEXTS.fullmatch(text):
        return [_unquoted(item) for item in re.findall(_QUOTED, text, re.DOTALL)]
    return None


def _unquoted(item: str) -> str:
    """The text of a quoted item. A backslash that was typed once, as in `'\\frac'`, stays."""
    if re.search(r"""\\[^\\'"nu]""", item.replace("\\\\", "")):
        return item[1:-1]
    try:
        return str(json.loads(item) if item[0] == '"' else ast.literal_eval(item))
    except (ValueError, SyntaxError):
        return item[1:-1]
