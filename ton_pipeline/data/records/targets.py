"""Decides where a row's gold and thought come from: the user's columns, or the reply that the record holds."""

import re
from typing import Any

from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.choices import match_choice, same_option
from ton_pipeline.answers.numbers import without_noun
from ton_pipeline.answers.scoring import LISTING
from ton_pipeline.data.files.cells import Number, as_list, cell_text, is_number
from ton_pipeline.data.records.columns import Roles
from ton_pipeline.data.records.conversations import Message
from ton_pipeline.data.records.flat import Flat
from ton_pipeline.data.records.golds import read_gold, settle_decimal_mark
from ton_pipeline.data.records.solutions import final_answer, is_text, split_thought
from ton_pipeline.data.rows import BadRecordError, Row
from ton_pipeline.data.settings import Records
from ton_pipeline.errors import TonError

WORKINGS = (
    *("solution", "rationale", "explanation", "reasoning", "reasoning_content"),
    *("cot", "cot_content", "complex_cot", "chain_of_thought"),
)
"""Columns that give the thought where they hold running text. Such a name may also head a column of labels."""


def fill_target(row: Row, flat: Flat, roles: Roles, options: Records, *, replies_are_golds: bool) -> list[str]:
    """Sets the row's answer and thought. Returns the columns of workings, which need no further role."""
    names, reply = roles["answer"], flat.reply if flat.reply and flat.reply.text.strip() else None
    cells = [flat.cells.get(name) for name in names]
    gold = "".join(map(cell_text, cells)).strip()
    may_describe = not replies_are_golds or (reply and isinstance(flat.cells.get("label"), bool))
    if names == ["label"] and gold and may_describe and "answer" not in options.columns:
        raise TonError(
            f"{row.where}: `label` could be the answer, or describe the row or rate its reply. "
            "Set `dataset.columns: {answer: label}`, or else `dataset.unused: [label]`."
        )
    reply_is_right = True
    if reply and replies_are_golds and (not gold or (flat.from_conversation and _is_only_working(gold, reply))):
        row.note("reply")
        row.thought = row.thought or reply.thought
        _read_answer(row, [reply.text], ["answer"], options)
    elif gold:
        supplied = row.thought
        _read_answer(row, cells, names, options)
        if reply and not supplied and options.columns.get("thought") != []:
            reply_is_right = _take_thought(row, reply)
    if "worked_solution" in row.notes and options.kind == "auto":
        row.answer = without_noun(row.answer, row.question)
    if whole := [each for name in roles["thought"] for each in replies_with_thoughts(flat.cells.get(name))]:
        row.thought = None
        _take_thought(row, next((each for each in whole if _reaches_gold(row, each)), whole[0]))
    workings = {name: text for name in WORKINGS if name not in names and (text := _as_text(flat.cells.get(name)))}
    if row.answer and not row.thought and "thought" not in options.columns:
        # Beside a wrong reply, any other working may be the reply's own.
        sound = (text for name, text in workings.items() if reply_is_right or name == "solution")
        row.thought = next(filter(None, map(_working, sound)), None)
    return list(workings)


def replies_with_thoughts(cell: Any) -> list[Message]:
    """The whole replies in a cell, which may list several samples. Each has a thought, and text after it."""
    parts = (split_thought(cell_text(item)) for item in as_list(cell) or [cell])
    return [Message("assistant", text, thought=thought) for thought, text in parts if thought and text]


def _is_only_working(gold: str, reply: Message) -> bool:
    """Whether the gold's cell is a solution that marks no answer, and is longer than the reply's answer."""
    return final_answer(gold)[0] is None and len(gold) > max(len(final_answer(reply.text)[0] or reply.text), 40)


def _take_thought(row: Row, reply: Message) -> bool:
    """Gives the row the reply's thought, if the reply reaches the gold. Returns whether it does."""
    is_right = _reaches_gold(row, reply)
    if thought := (reply.thought or _answer_and_working(reply)[1]).strip():
        row.thought = thought if is_right else row.thought
        row.note(*[] if is_right else ["wrong_reply"])
    return is_right


def _reaches_gold(row: Row, reply: Message) -> bool:
    said = _answer_and_working(reply)[0]
    numbers = re.findall(r"-?\d+(?:[.,]\d+)*", said)
    candidates = [said, *numbers] if len(numbers) == 1 and is_text(said) else [said]
    golds = accepted(row.answer)
    return any(same_option(each, gold) or match_choice(each, gold) for each in candidates for gold in golds)


def _answer_and_working(reply: Message) -> tuple[str, str]:
    try:
        said, working = final_answer(reply.text)
    except BadRecordError:
        return "", ""
    return reply.text.strip() if said is None else said, working


def _as_text(cell: Any) -> str:
    """A text, or a list of steps on a line each. Anything else gives an empty text."""
    steps = cell if isinstance(cell, list) else [cell]
    return "\n".join(steps).strip() if all(isinstance(step, str) for step in steps) else ""


def _working(text: str) -> str:
    """Empty where the text is only an answer or a label."""
    try:
        answer, working = final_answer(text)
    except BadRecordError:  # several boxes do no harm beside a gold
        return text
    if answer is not None:
        return working
    return text if is_text(text) else ""


def _read_answer(row: Row, cells: list[Any], names: list[str], options: Records) -> None:
    cell = cells[0] if len(cells) == 1 else cells
    if options.kind not in ("auto", *LISTING):  # such a kind reads its gold itself
        text = cell_text(cell)
        answer, thought = final_answer(text) if "</a" in text or "</think>" in text else (None, "")
        row.answer, row.thought = text if answer is None else answer, row.thought or thought
        return
    if options.label_names:
        cell = _class_name(cell_text(cell).strip(), options.label_names)
    corners = len(cells) in (2, 4) and not any(word in name for name in names for word in ("answer", "label"))
    if options.kind == "auto" and (corners or names in (["bbox"], ["box"], ["point"]) or options.coordinates):
        row.kind = "point"
    kind = row.kind or options.kind
    if kind == "point" and len(cells) > 1:
        cell = [Number(cell_text(each).strip().replace(",", ".")) for each in cells]
        row.sized_box = names[-1].split("_")[-1] in ("h", "height")
    row.typed_number = is_number(cell)
    read_gold(row, cell, kind, plural=len(cells) > 1 or names == ["answers"])
    if (kind := row.kind or options.kind) in ("auto", "number") and not row.typed_number:
        settle_decimal_mark(row, getattr(options, "decimal", "."), kind)


def _class_name(number: str, names: list[str]) -> str:
    if not number.isdecimal() or int(number) >= len(names):
        raise BadRecordError(f"the answer `{number[:60]}` is not a position in `label_names`, counted from 0")
    return names[int(number)]
