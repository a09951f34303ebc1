"""Other trainers' records (ShareGPT, LLaVA and verl), rewritten as plain columns."""

import re
from typing import Any

_TURNS = {"human": "user", "gpt": "assistant"}
# A closing sentence on how to format the reply would fight our own.
_INSTRUCTION = re.compile(
    r"\s*(?:You FIRST think about the reasoning process|Let's think step by step and output the final answer"
    r"|Output the thinking process in <think>|First,? output the thinking process in <think>).*",
    re.DOTALL | re.IGNORECASE,
)


class BadRecordError(Exception):
    pass


def flatten(cells: dict[str, Any]) -> dict[str, Any]:
    """`cells` has its keys in lower case."""
    key = next((key for key in ("conversations", "messages", "prompt") if isinstance(cells.get(key), list)), None)
    if key is None:
        return cells
    rest = {name: value for name, value in cells.items() if name not in (key, "reward_model", "extra_info")}
    turns = [turn for turn in map(_turn, cells[key]) if turn[0] != "system"]
    if isinstance(reward := cells.get("reward_model"), dict):
        extra = cells.get("extra_info") if isinstance(cells.get("extra_info"), dict) else {}
        rest = {name: value for name, value in (extra or {}).items() if name not in ("question", "answer")} | rest
        turns.append(("assistant", reward.get("ground_truth")))
    if [role for role, _ in turns] != ["user", "assistant"]:
        raise BadRecordError(f"the conversation has {len(turns)} turns, and only one question with its reply is read")
    return rest | {"question": _INSTRUCTION.sub("", turns[0][1]), "answer": turns[1][1]}


def _turn(turn: Any) -> tuple[str, Any]:
    if not isinstance(turn, dict):
        raise BadRecordError("a turn of the conversation is not an object")
    role, content = str(turn.get("from") or turn.get("role")), turn.get("value") or turn.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content if isinstance(part, dict) and part.get("text"))
    return _TURNS.get(role, role), str(content)
