"""The kind `action`: one step on a phone's screen."""

import ast
import json
import re
import warnings
from dataclasses import dataclass
from typing import Any

from ton_pipeline.answers.points import UNIT, Frame, Point, continuous_match, in_frame, read_point

MAX_CHARACTERS = 2000
DIRECTIONS = ("up", "down", "left", "right")
TYPES = ("click", "type", "scroll", "back", "home", "enter", "complete", "impossible")
PAPER_TOLERANCE = 0.2


@dataclass(frozen=True)
class Action:
    type: str
    point: Point | None = None
    text: str | None = None
    direction: str | None = None


def write_action(action: Action, frame: Frame = UNIT) -> str:
    point = action.point and in_frame(action.point, frame)
    fields = {"action": action.type, "point": point, "text": action.text, "direction": action.direction}
    return json.dumps({key: value for key, value in fields.items() if value is not None}, ensure_ascii=False)


def read_action(text: str, frame: Frame = UNIT) -> Action | None:
    """Reads our JSON, and the authors' Python dict, whose `position` is [y, x] in 0 to 1."""
    fields = _fields(text.strip()) if len(text) <= MAX_CHARACTERS else None
    if not isinstance(fields, dict) or not isinstance(name := fields.get("action"), str):
        return None
    name = re.sub(r"^(?:press|status task) ", "", name.lower().replace("_", " ").strip())
    kind, _, direction = name.partition(" ")
    if kind not in TYPES or (direction and kind != "scroll"):
        return None
    if kind == "click":
        if "point" in fields:
            return Action(kind, point=read_point(str(fields["point"]), frame))
        position = read_point(str(fields.get("position")))
        return Action(kind, point=position[::-1] if position and len(position) == 2 else None)
    if kind == "type":
        typed = fields.get("text", fields.get("value"))
        return Action(kind, text=None if typed is None else str(typed))
    if kind == "scroll":
        direction = direction or str(fields.get("direction")).lower()
        return Action(kind, direction=direction if direction in DIRECTIONS else None)
    return Action(kind)


def _fields(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)  # literals only: nothing in the text runs
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def same_type(action: Action, gold: Action) -> bool:
    """As in the paper, each direction of scrolling is a type of its own."""
    return (action.type, action.direction) == (gold.type, gold.direction) and (
        gold.type != "scroll" or gold.direction is not None
    )


def discrete_match(action: Action, gold: Action) -> bool:
    """The type, the direction and the typed text, which may differ in case and spacing."""
    if gold.type == "type" and (action.text is None or gold.text is None):
        return False
    typed, wanted = ((text or "").casefold().split() for text in (action.text, gold.text))
    return same_type(action, gold) and typed == wanted


def click_match(action: Action, gold: Action, tolerance: float) -> bool:
    return bool(action.point and gold.point and continuous_match(action.point, gold.point, tolerance))


def paper_match(action: Action, gold: Action) -> bool:
    """The authors' evaluation: a wider click, text by containment, and `impossible` never exact."""
    if not same_type(action, gold) or gold.type == "impossible":
        return False
    if gold.type == "click":
        return click_match(action, gold, PAPER_TOLERANCE)
    typed, wanted = (action.text or "").lower(), (gold.text or "").lower()
    return typed in wanted or wanted in typed
